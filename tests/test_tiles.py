"""Large images, detected in tiles."""

import json
import tracemalloc

import cv2
import numpy as np
import pytest
import torch
from helpers import iou

from wlu_mmdet import Predictor, evaluate, export, upgrade
from wlu_mmdet.cli import main
from wlu_mmdet.core.table import BoxTable
from wlu_mmdet.postprocess.tiles import _survivors, merge_tiles, tile_windows

SIDE = 128  # of the demo's images


@pytest.mark.parametrize("seed", range(20))
def test_tiles_cover_the_image_and_every_small_object_lies_whole_in_one(seed):
    rng = np.random.default_rng(seed)
    (width, height), tile = rng.integers(20, 3000, 2), int(rng.integers(64, 700))
    windows = tile_windows(width, height, tile)
    assert windows[-1].tolist() == [0, 0, width, height]
    assert (windows >= 0).all() and (windows[:, 2:] <= (width, height)).all()
    smallest = windows[(windows[:, 2:] - windows[:, :2] <= tile).all(axis=1)]
    sides = np.minimum(tile // 3 - 1, (width, height))
    for start in rng.uniform(0, np.subtract((width, height), sides), (50, 2)):
        assert ((smallest[:, :2] <= start) & (start + sides <= smallest[:, 2:])).all(axis=1).any()


def in_tiles(tiles, boxes, scores):
    boxes = torch.tensor(boxes, dtype=torch.float32)
    around = torch.tensor([-2.0, 2])
    return BoxTable(
        torch.tensor(tiles),
        boxes,
        torch.tensor(scores),
        torch.zeros(len(boxes), dtype=torch.long),
        probabilities=torch.tensor(scores),
        edge_intervals=boxes[..., None] + around,
        size_intervals=(boxes[:, 2:] - boxes[:, :2])[..., None] + around,
    )


def test_merging_by_hand():
    windows = tile_windows(600, 300, 400)  # x from 0 and from 200, and the whole image
    cut_copy, whole_copy, lone_cut = [380, 50, 400, 90], [180, 50, 230, 90], [0, 200, 30, 240]
    merged = merge_tiles(
        in_tiles([0, 1, 1], [cut_copy, whole_copy, lone_cut], [0.9, 0.8, 0.5]), windows
    )
    assert merged.bboxes.tolist() == [[380, 50, 430, 90], [200, 200, 230, 240]]
    assert merged.scores.tolist() == pytest.approx([0.8, 0.2])
    assert merged.edge_intervals[0].tolist() == [[378, 382], [48, 52], [428, 432], [88, 92]]
    assert merged.edge_intervals[1].tolist() == [[0, 202], [198, 202], [228, 232], [238, 242]]
    assert merged.size_intervals[1].tolist() == [[28, 232], [38, 42]]


def test_the_images_own_border_cuts_nothing_and_a_tile_keeps_its_duplicates():
    boxes = [[0, 0, 30, 300], [1, 0, 30, 300]]
    merged = merge_tiles(in_tiles([0, 0], boxes, [0.9, 0.8]), tile_windows(600, 300, 400))
    assert merged.bboxes.tolist() == boxes
    assert merged.scores.tolist() == pytest.approx([0.9, 0.8])


@pytest.mark.parametrize("count", [0, 1, 300])
def test_suppression_between_tiles_against_a_loop(count):
    rng = np.random.default_rng(count)
    corners = rng.uniform(0, 60, (count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(15, 30, (count, 2))])
    tiles, labels, kept = rng.integers(4, size=count), rng.integers(2, size=count), []
    for row in range(count):
        rivals = (k for k in kept if labels[k] == labels[row] and tiles[k] != tiles[row])
        if not any(iou(boxes[k], boxes[row]) > 0.55 for k in rivals):
            kept.append(row)
    assert _survivors(BoxTable(tiles, boxes, None, labels), np.zeros(count, bool)) == kept


def write_mosaics(demo_dir, split, folder, count=12, side=4):
    labels = json.loads((demo_dir / "scenes" / f"{split}.json").read_text())
    photos, images, annotations = iter(labels["images"]), [], []
    for number in range(count):
        canvas = np.zeros((side * SIDE, side * SIDE, 3), np.uint8)
        for y, x in SIDE * np.indices((side, side)).reshape(2, -1).T:
            photo = next(photos)
            canvas[y : y + SIDE, x : x + SIDE] = cv2.imread(
                str(demo_dir / "scenes" / photo["file_name"])
            )
            for each in (a for a in labels["annotations"] if a["image_id"] == photo["id"]):
                box = np.add(each["bbox"], [x, y, 0, 0]).tolist()
                annotations.append(dict(each, image_id=number, bbox=box))
        cv2.imwrite(str(folder / (name := f"{split}{'abcdefghijkl'[number]}.png")), canvas)
        images.append(dict(id=number, file_name=name, width=len(canvas), height=len(canvas)))
    (file := folder / f"{split}.json").write_text(
        json.dumps(dict(labels, images=images, annotations=annotations))
    )
    return file


@pytest.fixture(scope="module")
def mosaics(demo_dir, tmp_path_factory):
    return [
        write_mosaics(demo_dir, split, tmp_path_factory.mktemp(split)) for split in ("calib", "val")
    ]


def test_intervals_of_small_images_hold_in_the_pixels_of_a_large_one(mosaics, demo_dir, tmp_path):
    whole, tiled = (
        evaluate(
            demo_dir / "model.pth", mosaics[1], out=tmp_path / str(tile), tile=tile, suspects=False
        )
        for tile in (0, SIDE)
    )
    assert tiled["AP50"]["value"] > 85 > 40 > whole["AP50"]["value"]
    assert tiled["intervals"]["groups"][0]["value"] == pytest.approx(0.89, abs=0.05)
    with pytest.raises(ValueError, match=r"another --tile.*calibrate again"):
        Predictor(demo_dir / "model.pth", tile=SIDE, recall=0.5)


def test_upgrade_chooses_tiles_and_every_verb_then_uses_them(mosaics, demo_dir, tmp_path):
    result = upgrade(demo_dir / "model.pth", mosaics[0], out=tmp_path, engine="torch")
    assert f"Tiles of {SIDE} px: +" in str(result)
    assert result.comparison.gains["mAP"]["low"] > 20

    model = tmp_path / "model.pth"
    results = evaluate(model, mosaics[1], out=tmp_path, recall=0.8, suspects=False)
    assert results["intervals"]["groups"][0]["value"] == pytest.approx(0.9, abs=0.035)
    assert abs(results["probabilities"]["groups"][0]["value"]) < 0.03
    assert results["thresholds"]["recall"]["value"] > 0.78

    main(["predict", str(model), str(mosaics[1].parent), "--out", str(tmp_path / "out")])
    written = json.loads((tmp_path / "out" / "predictions.json").read_text())
    total = sum(estimate for estimate, _, _ in written["counts"].values())
    assert total == pytest.approx(results["objects"], rel=0.06)
    first = written["images"][0]
    found = Predictor(model)(first["path"])
    boxes = torch.tensor([each["box"] for each in first["detections"]])
    torch.testing.assert_close(found.bboxes[found.scores >= 0.3], boxes, atol=0.01, rtol=0)
    with pytest.raises(ValueError, match="cannot cut tiles"):
        export(model, out=tmp_path / "model.onnx")


def test_the_limit_on_boxes_is_for_each_tile_and_pixels_are_not_copied(mosaics, demo_dir):
    predictor = Predictor(demo_dir / "model.pth", engine="torch", tile=SIDE)
    predictor.model.test_cfg.max_per_img = 2
    image = np.tile(cv2.imread(str(mosaics[1].with_name("vala.png"))), (3, 3, 1))
    tracemalloc.start()  # which sees NumPy's arrays
    count, peak = len(predictor(image)), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count > 200
    assert peak < image.nbytes
    predictor.model.test_cfg.conf_thr = 2
    with pytest.warns(UserWarning, match="conf_thr changed"):
        assert predictor(image[:200, :300]).bboxes.shape == (0, 4)
