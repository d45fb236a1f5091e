import json

import pytest
from huggingface_hub.errors import LocalEntryNotFoundError

from wlu_mmdet.apis.pretrained import DETR, DETR_CALIBRATION, detr_weights
from wlu_mmdet.cli import main
from wlu_mmdet.engine.configs.stored import stored_config
from wlu_mmdet.engine.safe_loading import load_file, stored_classes


def test_only_our_calibration_and_a_config_are_shipped():
    shipped = load_file(DETR_CALIBRATION)
    assert all(name.startswith("calibration.") for name in shipped["state_dict"])
    assert stored_config(shipped).model.base == "DETR"
    assert stored_classes(shipped)[:2] == ("person", "bicycle")


def test_without_a_network_the_error_is_one_line(scenes, tmp_path, monkeypatch):
    def offline(*_, revision):
        raise LocalEntryNotFoundError("A long\nexplanation")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(SystemExit, match=r"^wlu: .*downloaded.*Is there a network\?$"):
        main(["predict", DETR, str(scenes / "val"), "--out", str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()


def test_a_broken_download_is_named(scenes, tmp_path, monkeypatch):
    (file := tmp_path / "model.safetensors").write_bytes(b"<html>")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, revision: file)
    with pytest.raises(SystemExit, match=r"model\.safetensors is a broken download"):
        main(["predict", DETR, str(scenes / "val"), "--out", str(tmp_path / "out")])


def test_it_finds_a_labelled_person_with_intervals(real_data, tmp_path):
    data = real_data("coco_mini")
    try:
        detr_weights()
    except ConnectionError as error:
        pytest.skip(str(error))
    labels = json.loads((data / "val.json").read_bytes())
    people = [each for each in labels["annotations"][:50] if each["category_id"] == 1]
    person = max((each for each in people if not each["iscrowd"]), key=lambda each: each["area"])
    name = next(each["file_name"] for each in labels["images"] if each["id"] == person["image_id"])

    main(["predict", DETR, str(data / "val" / name), "--out", str(tmp_path)])
    (image,) = json.loads((tmp_path / "predictions.json").read_bytes())["images"]
    x, y, width, height = person["bbox"]
    box = pytest.approx([x, y, x + width, y + height], abs=0.1 * max(width, height))
    best = next(each for each in image["detections"] if each["box"] == box)
    assert (best["class"], len(best["edge_intervals"])) == ("person", 4)
    assert best["probability"] > 0.8
