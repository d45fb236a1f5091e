"""What `wlu predict` writes is never lost once a user has worked on it, nor taken for the truth."""

import json

import pytest
import torch
import yaml

from wlu_mmdet import calibrate, upgrade
from wlu_mmdet.cli import main
from wlu_mmdet.core.files import locked


@pytest.fixture
def predict(demo_dir, tmp_path):
    def run(*options, inputs="scenes/val/0001.png", model=demo_dir / "model.pth"):
        main(["predict", str(model), str(demo_dir / inputs), "--out", f"{tmp_path}/out", *options])
        return tmp_path / "out"

    return run


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


ALL_FORMATS = ("--format", "coco", "--format", "yolo", "--format", "csv")
FILES = ["yolo/labels/0001.txt", "coco/annotations.json", "predictions.csv", "predictions.json"]


@pytest.mark.parametrize("name", [*FILES, "pictures/0001.jpg"])
def test_overwrite_touches_nothing_once_a_file_has_changed(name, predict):
    out = predict(*ALL_FORMATS)
    predict(*ALL_FORMATS, "--overwrite")
    (out / name).write_bytes((out / name).read_bytes() + b"\n")
    before = contents(out)
    for options in (ALL_FORMATS, ()):
        with pytest.raises(SystemExit, match=f"{name}, have changed"):
            predict(*options, "--overwrite")
    assert contents(out) == before


def test_labels_that_we_did_not_write_are_not_replaced(predict, tmp_path):
    (file := tmp_path / "out" / "yolo" / "labels" / "0001.txt").parent.mkdir(parents=True)
    file.write_text("0 0.5 0.5 0.1 0.1")
    with pytest.raises(SystemExit, match="Nothing was replaced"):
        predict("--format", "yolo", "--overwrite")
    assert file.read_text() == "0 0.5 0.5 0.1 0.1"


def test_two_runs_do_not_share_a_folder(predict, tmp_path):
    with locked(tmp_path / "out"), pytest.raises(SystemExit, match="Another run writes"):
        predict("--overwrite")


def test_data_yaml_has_both_splits_that_ultralytics_requires(predict):
    settings = yaml.safe_load((predict("--format", "yolo") / "yolo" / "data.yaml").read_text())
    assert settings["train"] == settings["val"] == "images"


@pytest.mark.parametrize(("fit", "digits"), [(calibrate, 6), (upgrade, 6), (calibrate, 0)])
def test_a_model_is_not_calibrated_on_its_own_pre_labels(fit, digits, predict, demo_dir, tmp_path):
    out = predict("--format", "coco", "--no-pictures", inputs="scenes/calib")
    content = json.loads((file := out / "coco" / "annotations.json").read_text())
    for each in content["annotations"]:
        x, y, width, height = each["bbox"]
        x1, y1, x2, y2 = (round(value, digits) for value in (x, y, x + width, y + height))
        each["bbox"] = [x1, y1, x2 - x1, y2 - y1]
    file.write_text(json.dumps(content))
    with pytest.raises(ValueError, match="pre-labels"):
        fit(demo_dir / "model.pth", file, out=tmp_path / "fit")


def test_numbers_that_json_lacks_are_a_failure(predict, tmp_path, monkeypatch):
    def broken_scales(outputs, sizes):
        return torch.full_like(outputs, torch.nan)

    monkeypatch.setattr("wlu_mmdet.core.calibration.learnt.scales_of", broken_scales)
    with pytest.raises(SystemExit, match="not finite"):
        predict("--no-pictures")
    assert json.loads((tmp_path / "out" / "predictions.json").read_text())["images"] == []
