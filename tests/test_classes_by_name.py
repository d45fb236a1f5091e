"""Labels whose classes are fewer than the model's, in another order, or spelt otherwise."""

import json
import shutil

import pytest
import torch
from helpers import ROOT, run
from mmengine.config import Config

from wlu_mmdet import Predictor, calibrate, evaluate
from wlu_mmdet.cli import main
from wlu_mmdet.engine.class_order import trained_order

pytestmark = pytest.mark.slow


@pytest.fixture
def edited(demo_dir, tmp_path):
    """Write a copy of one of the demo's label files, changed in place by a function."""

    def write(split, change):
        content = json.loads((demo_dir / "scenes" / f"{split}.json").read_text())
        change(content)
        (tmp_path / split).symlink_to(demo_dir / "scenes" / split)
        (file := tmp_path / f"{split}.json").write_text(json.dumps(content))
        return file

    return write


def without_last_class(content):
    dropped = content["categories"].pop()["id"]
    content["annotations"] = [a for a in content["annotations"] if a["category_id"] != dropped]


def test_a_class_that_the_labels_do_not_define_is_not_judged(demo_dir, edited, tmp_path):
    model = demo_dir / "model.pth"
    whole = evaluate(model, demo_dir / "scenes" / "val.json", out=tmp_path / "whole")
    part = evaluate(model, edited("val", without_last_class), out=tmp_path / "part")
    assert part["best"] == whole["classes"][0]["best"]
    assert any("neither judged nor fitted" in note for note in part["notes"])
    assert whole["classes"][1]["name"] not in (tmp_path / "part" / "suspects.csv").read_text()


def test_nor_is_it_fitted(demo_dir, edited, tmp_path):
    calibrate(demo_dir / "model.pth", edited("calib", without_last_class), out=tmp_path / "out")
    predictor = Predictor(tmp_path / "out" / "model.pth", engine="torch")
    results = predictor(sorted((demo_dir / "scenes" / "val").glob("*.png"))[:20])
    sure = torch.cat([r.probabilities[(r.labels == 1) & (r.scores > 0.7)] for r in results])
    assert len(sure) > 5 and sure.mean() > 0.8


def test_map_gives_a_class_the_models_name(demo_dir, edited, tmp_path):
    model, first = (
        demo_dir / "model.pth",
        Predictor(demo_dir / "model.pth", engine="torch").classes[0],
    )
    labels = edited("calib", lambda content: content["categories"][0].update(name=f"{first}s"))
    expected = evaluate(model, demo_dir / "scenes" / "calib.json", out=tmp_path / "whole")

    unmapped = evaluate(model, labels, out=tmp_path / "unmapped")
    assert unmapped["objects"] == expected["classes"][1]["objects"]
    assert any("--map LABEL=CLASS" in note for note in unmapped["notes"])

    option = ["--map", f"{first}s={first}"]
    main(["calibrate", str(model), str(labels), "--out", f"{tmp_path}/fit", *option])
    main(
        [
            "evaluate",
            f"{tmp_path}/fit/model.pth",
            str(labels),
            "--out",
            f"{tmp_path}/mapped",
            *option,
        ]
    )
    mapped = json.loads((tmp_path / "mapped" / "results.json").read_text())
    assert mapped["objects"] == expected["objects"]
    assert mapped["mAP"]["value"] == pytest.approx(expected["mAP"]["value"], abs=0.5)
    assert f"--map={first}s={first}" in mapped["mend"]

    printed = run(ROOT / "tools" / "test.py", "fit/config.py", "fit/model.pth", cwd=tmp_path)
    assert f"bbox_mAP: {mapped['mAP']['value'] / 100:.2f}"[:-1] in printed
    with pytest.raises(ValueError, match="the model has no class 'cat'"):
        evaluate(model, labels, out=tmp_path / "wrong", rename={f"{first}s": "cat"})


def stock_config(demo_dir, **files):
    """The demo's config, with `CocoDataset` on other label files."""
    cfg = Config.fromfile(demo_dir / "config.py")
    for split, file in files.items():
        cfg[f"{split}_dataloader"].dataset.update(type="CocoDataset", ann_file=str(file))
    return cfg


def test_coco_datasets_order_of_categories_does_not_matter(demo_dir, edited, tmp_path):
    labels = edited("calib", lambda content: content["categories"].reverse())
    fits = [
        calibrate(demo_dir / "model.pth", config=cfg, out=tmp_path / name).calibrator.model
        for name, cfg in dict(
            a=stock_config(demo_dir), b=stock_config(demo_dir, calib=labels)
        ).items()
    ]
    torch.testing.assert_close(fits[0].errors, fits[1].errors)


def test_names_that_training_swapped_are_mended(demo_dir, tmp_path):
    cfg = stock_config(demo_dir, train=demo_dir / "scenes" / "train.json")
    right = cfg.test_dataloader.dataset.metainfo.classes
    for split in ("train", "calib", "val", "test"):
        cfg[f"{split}_dataloader"].dataset.metainfo = dict(classes=right[::-1])
    stored = torch.load(demo_dir / "model.pth")
    stored["meta"] = dict(cfg=cfg.pretty_text, dataset_meta=dict(classes=right[::-1]))
    torch.save(stored, tmp_path / "swapped.pth")
    result = calibrate(tmp_path / "swapped.pth", config=cfg, out=tmp_path / "out")
    assert any("swapped" in note for note in result.notes)
    assert Predictor(tmp_path / "out" / "model.pth", engine="torch").classes == tuple(right)


def test_renamed_training_images_are_no_calibration_images(demo_dir, tmp_path):
    content = json.loads((demo_dir / "scenes" / "train.json").read_text())
    for image in content["images"]:
        source = next((demo_dir / "scenes" / "train").glob(image["file_name"].split("/")[-1]))
        image["file_name"] = shutil.copy(source, tmp_path / f"copy of {source.name}").name
    (tmp_path / "val.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match=f"{len(content['images'])} calibration images"):
        calibrate(demo_dir / "model.pth", tmp_path / "val.json", out=tmp_path / "out")


def test_the_detectors_preference_decides_between_two_labels_of_one_object(
    demo_dir, edited, tmp_path
):
    doubled = []

    def double_one(content):
        first = content["annotations"][0]
        other = next(each for each in content["categories"] if each["id"] != first["category_id"])
        content["annotations"].append(dict(first, id=10**6, category_id=other["id"]))
        doubled.extend([other["name"], round(first["bbox"][0], 1)])

    evaluate(demo_dir / "model.pth", edited("val", double_one), out=tmp_path / "out")
    rows = (tmp_path / "out" / "suspects.csv").read_text().splitlines()
    assert any('"wrong_class"' in row and f'"{doubled[0]}",{doubled[1]}' in row for row in rows)


def test_a_published_checkpoint_is_not_reordered_by_a_users_file_at_its_path(edited):
    file = edited("train", lambda content: content["categories"].reverse())
    names = tuple(each["name"] for each in json.loads(file.read_text())["categories"])
    dataset = dict(type="CocoDataset", ann_file=str(file))
    for metainfo, expected in ((None, names[::-1]), (dict(classes=names[::-1]), names)):
        meta = dict(cfg=f"train_dataloader = {dict(dataset=dict(dataset, metainfo=metainfo))}")
        assert trained_order(meta, names[::-1]) == expected
