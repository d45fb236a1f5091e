"""Predictions in other tools' formats read back as they were."""

import csv
import json
import re
import shutil

import numpy as np
import pytest
import torch
from helpers import ROOT
from PIL import Image
from pycocotools.coco import COCO

from wlu_mmdet import Predictor
from wlu_mmdet.cli import main
from wlu_mmdet.datasets.discovery import find_splits
from wlu_mmdet.datasets.inspection import inspect_images

NAMES = ("=1+1", "螺母, no")


@pytest.fixture
def predict(demo_dir, tmp_path):
    """Predict on images whose names collide, and return each one's boxes."""
    checkpoint = torch.load(demo_dir / "model.pth")
    checkpoint["meta"]["dataset_meta"]["classes"] = NAMES
    torch.save(checkpoint, tmp_path / "model.pth")
    (tmp_path / "in" / "sub").mkdir(parents=True)
    for number, name in enumerate(["a.png", "a.jpg", "sub/a.png", "z.png"], 1):
        Image.open(demo_dir / f"scenes/val/000{number}.png").resize((200, 180)).save(
            tmp_path / "in" / name
        )

    def run(kind, *options):
        files = [str(tmp_path / name) for name in ("model.pth", "in")]
        main(["predict", *files, "--out", str(tmp_path / "out"), "--format", kind, *options])
        images = json.loads((tmp_path / "out" / "predictions.json").read_bytes())["images"]
        return [image["detections"] for image in images]

    return run


def assert_same_boxes(actual, expected):
    expected = sorted([*each["box"], each["label"]] for image in expected for each in image)
    assert len(expected) > 3
    np.testing.assert_allclose(sorted(actual), expected, atol=0.01)


@pytest.mark.parametrize("kind", ["coco", "yolo"])
@pytest.mark.parametrize("folder", ["out", "out/{}"])
def test_wlu_init_reads_them_as_labels(kind, folder, predict, tmp_path):
    expected = predict(kind)
    split = find_splits(tmp_path / folder.format(kind))[0]["train"]
    inspect_images(split.labels, [split.folder / image.name for image in split.labels.images])
    assert len(split.labels.images) == 4
    boxes = [box for image in split.labels.images for box in image.boxes]
    rows = [[b.x, b.y, b.x + b.width, b.y + b.height, NAMES.index(b.name)] for b in boxes]
    assert_same_boxes(rows, expected)


@pytest.mark.parametrize("kind", ["coco", "yolo"])
def test_supervision_reads_them(kind, predict, tmp_path):
    sv = pytest.importorskip("supervision")
    expected, folder = predict(kind, "--no-pictures"), tmp_path / "out" / kind
    files = ["annotations.json"] if kind == "coco" else ["labels", "data.yaml"]
    read = getattr(sv.DetectionDataset, f"from_{kind}")
    dataset = read(*(str(folder / name) for name in ["images", *files]))
    rows = [np.column_stack([each.xyxy, each.class_id]) for *_, each in dataset]
    assert_same_boxes(np.vstack(rows).tolist(), expected)
    assert tuple(dataset.classes) == NAMES
    assert not (tmp_path / "out" / "pictures").exists()


def test_pycocotools_reads_them_with_their_intervals(predict, tmp_path):
    first, *_ = predict("coco")
    coco = COCO(str(tmp_path / "out" / "coco" / "annotations.json"))
    assert coco.imgToAnns[1][0]["edge_intervals"] == first[0]["edge_intervals"]
    assert sorted(file.name for file in (tmp_path / "out" / "pictures").rglob("*.jpg")) == [
        *("a.jpg", "a.jpg.jpg", "a.png.jpg", "z.jpg")
    ]
    predict("json", "--overwrite")
    assert not list((tmp_path / "out" / "coco").rglob("*.*"))


def test_text_in_the_csv_stays_text(predict, tmp_path):
    first, *_ = predict("csv")
    with (tmp_path / "out" / "predictions.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert {row["class"] for row in rows} == {"'=1+1", NAMES[1]}
    assert float(rows[0]["height_high"]) == first[0]["size_intervals"][1][1]


def test_a_users_photos_in_the_way_are_not_drawn_over(demo_dir, tmp_path):
    (tmp_path / "pictures").mkdir()
    photo = shutil.copy(demo_dir / "scenes/val/0001.png", tmp_path / "pictures" / "a.jpg")
    with pytest.raises(SystemExit, match="inputs lie where results go"):
        main(
            [
                "predict",
                str(demo_dir / "model.pth"),
                str(photo),
                "--out",
                str(tmp_path),
                "--overwrite",
            ]
        )


def test_the_documented_line_for_supervision(demo_dir):
    sv = pytest.importorskip("supervision")
    line = re.search(r"detections = sv\..*", (ROOT / "docs" / "predictions.md").read_text())[0]
    names = dict(sv=sv, result=Predictor(demo_dir / "model.pth")(demo_dir / "scenes/val/0001.png"))
    exec(line, names)
    assert np.array_equal(names["detections"][1].xyxy[0], names["result"].bboxes[1])
    assert np.array_equal(
        names["detections"][1]["edge_intervals"][0], names["result"].edge_intervals[1]
    )
