import csv
import json
import shlex
import shutil

import numpy as np
import pytest
import torch
from helpers import run, table

from wlu_mmdet.cli import main
from wlu_mmdet.core.bootstrap import Bootstrap
from wlu_mmdet.core.calibration import ensemble
from wlu_mmdet.core.groups import coverage_by_group
from wlu_mmdet.core.labelled import objects_table
from wlu_mmdet.core.matching import match
from wlu_mmdet.core.precision import precision_and_recall
from wlu_mmdet.core.scenes import Scenes
from wlu_mmdet.core.suspects import find_suspects


@pytest.fixture(autouse=True)
def _short_fits(monkeypatch):
    monkeypatch.setattr(ensemble, "_STEPS", 150)


@pytest.fixture
def labels(demo_dir, tmp_path):
    """The demo's validation labels."""
    shutil.copytree(demo_dir / "scenes" / "val", tmp_path / "val")
    return json.loads((demo_dir / "scenes" / "val.json").read_text())


def evaluate(model, labels, tmp_path, *options, out="out"):
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    main(
        ["evaluate", str(model), f"{tmp_path}/labels.json", "--out", f"{tmp_path}/{out}", *options]
    )
    return json.loads((tmp_path / out / "results.json").read_bytes())


def flagged(results, kind):
    return [g["name"] for g in results["intervals"]["groups"] if g["flagged"] and g["kind"] == kind]


def test_a_drifted_group_is_flagged_and_the_printed_command_mends_it(
    labels, demo_dir, tmp_path, capsys
):
    night = {image["id"] for image in labels["images"][::2]}
    for image in labels["images"]:
        name = f"val/{'night' if image['id'] in night else '<b>day'}_{image['id']}.png"
        (tmp_path / image["file_name"]).rename(tmp_path / name)
        image["file_name"] = name
    rng = np.random.default_rng(0)
    for each in labels["annotations"]:  # whose labels were drawn less carefully
        each["bbox"] = (each["bbox"] + rng.normal(0, 2, 4) * (each["image_id"] in night)).tolist()

    results = evaluate(demo_dir / "model.pth", labels, tmp_path, "--group-by", "(.*)_")
    assert flagged(results, "group") == ["night"]
    assert [group["images"] for group in results["groups"]] == [100, 100]
    assert results["groups"][0]["mAP"] > results["mAP"]["value"] > results["groups"][1]["mAP"]
    assert f"Calibrate again on these images: {results['mend']}" in capsys.readouterr().out
    page = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;day" in page
    assert "<b>day" not in page

    main(shlex.split(results["mend"])[1:])
    again = evaluate(tmp_path / "out" / "calibrated" / "model.pth", labels, tmp_path, out="again")
    assert 0.89 < again["intervals"]["groups"][0]["value"] < 0.94  # on its own images, it errs high
    assert (results["calibrated_on"], again["calibrated_on"]) == (0, 200)
    assert "calibration set has 200 of these images" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="--overwrite"):
        evaluate(demo_dir / "model.pth", labels, tmp_path)
    with pytest.raises(SystemExit, match="are training images too"):  # which it still knows
        model = tmp_path / "out" / "calibrated" / "model.pth"
        main(["calibrate", str(model), f"{demo_dir}/scenes/train.json", "--out", f"{tmp_path}/no"])


def test_copies_of_calibration_images_are_counted(demo_dir, tmp_path):
    shutil.copytree(demo_dir / "scenes" / "calib", tmp_path / "calib")
    labels = json.loads((demo_dir / "scenes" / "calib.json").read_text())
    labels["images"] = labels["images"][:8]
    labels["annotations"] = [each for each in labels["annotations"] if each["image_id"] <= 8]
    results = evaluate(demo_dir / "model.pth", labels, tmp_path)
    assert (results["trained_on"], results["calibrated_on"]) == (0, 8)


def test_wrong_labels_head_the_list(labels, demo_dir, tmp_path):
    renamed, dropped = (dict(labels["annotations"][i]) for i in (40, 70))
    labels["annotations"][40]["category_id"] = 3 - renamed["category_id"]
    del labels["annotations"][70]

    results = evaluate(demo_dir / "model.pth", labels, tmp_path)
    assert not any(group["flagged"] for group in results["intervals"]["groups"])
    with (tmp_path / "out" / "suspects.csv").open() as file:
        rows = {row["kind"]: row for row in list(csv.DictReader(file))[:4][::-1]}
    names = {image["id"]: str(tmp_path / image["file_name"]) for image in labels["images"]}
    for kind, original in dict(wrong_class=renamed, missing_object=dropped).items():
        assert rows[kind]["image"] == names[original["image_id"]]
        assert rows[kind]["suggested_class"] == ("warm", "cool")[original["category_id"] - 1]
        assert float(rows[kind]["suggested_x1"]) == pytest.approx(original["bbox"][0], abs=8)


def test_bfloat16_is_measured_on_request(labels, demo_dir, tmp_path):
    exact, fast = (
        evaluate(demo_dir / "model.pth", labels, tmp_path, *options, "--overwrite")["mAP"]["value"]
        for options in ([], ["--bfloat16"])
    )
    assert 0 < abs(exact - fast) < 2


def test_each_kind_of_wrong_label_is_found_with_its_mend():
    rng, images = np.random.default_rng(0), np.arange(200).repeat(2)
    corners = rng.uniform(0, 40, (400, 2)) + np.tile([[0, 0], [100, 0]], (200, 1))
    boxes = np.hstack([corners, corners + rng.uniform(30, 50, (400, 2))])
    truth = table(images=images, bboxes=boxes, labels=rng.integers(2, size=400), crowd=images < 0)
    detections = truth.replace(bboxes=boxes + rng.normal(0, 1, boxes.shape))
    detections.scores = rng.uniform(0.6, 1, 400)

    spoilt = truth[np.array([*range(399), 20])]  # the last object has no label
    spoilt.bboxes[0, 2] -= 12
    spoilt.labels[10] = 1 - spoilt.labels[10]
    spoilt.bboxes[-1] = [50, 140, 90, 180]
    suspects = find_suspects(detections, spoilt, np.full((200, 4), 200))
    top = {each.kind: each for each in suspects[:4]}
    assert {kind: each.image for kind, each in top.items()} == dict(
        misplaced_edge=0, wrong_class=5, box_on_nothing=10, missing_object=199
    )
    assert top["misplaced_edge"].suggested_box == pytest.approx(boxes[0], abs=3)
    assert top["wrong_class"].suggested_label == truth.labels[10]
    assert top["missing_object"].suggested_box == pytest.approx(boxes[-1], abs=3)


def test_an_uncalibrated_model_on_its_training_images(demo_dir, tmp_path, capsys):
    labels = json.loads((demo_dir / "scenes" / "train.json").read_text())
    labels["images"] = labels["images"][:8]
    labels["annotations"] = [each for each in labels["annotations"] if each["image_id"] <= 8]
    (checkpoint,) = (demo_dir / "training").glob("*.pth")
    results = evaluate(checkpoint, labels, tmp_path, "--images", str(demo_dir / "scenes"))
    assert (results["trained_on"], results["intervals"]) == (8, None)
    assert results["AP50"]["value"] > 90
    assert "trained on 8 of these images" in capsys.readouterr().out


@pytest.mark.parametrize("verb", ["evaluate", "calibrate"])
def test_in_a_process_that_has_built_nothing_yet(verb, demo_dir, scenes, tmp_path):
    arguments = [verb, demo_dir / "model.pth", scenes / "val.json", "--out", tmp_path]
    output = run("-c", "from wlu_mmdet.cli import main; main()", *arguments, cwd=tmp_path)
    assert "5 images" in output


@pytest.mark.parametrize("joint", [False, True])
@pytest.mark.parametrize(("count", "classes", "draws"), [(300, 40, 20), (5, 1, 150)])
def test_chance_alone_is_seldom_flagged(count, classes, draws, joint):
    """Intervals that hold in every class, with edges that are missed together in an image."""
    rng, alarms, rows = np.random.default_rng(0), 0, 8 * count
    images, labels = np.arange(count).repeat(8), rng.integers(classes, size=rows)
    boxes = np.tile(100.0 * np.arange(8), count)[:, None] + [0, 0, 50, 50]
    objects = table(images=images, bboxes=boxes, labels=labels, crowd=labels < 0, areas=labels + 1)
    names, coverage = list(map(str, range(classes))), dict(level=0.9, joint=joint)
    for _ in range(draws):
        missed = rng.random((rows, 1 if joint else 4)) < rng.beta(1, 9, count)[images, None]
        detections = objects.replace(scores=rng.random(rows), limits=np.full((rows, 4), 999))
        detections.edge_intervals = (boxes + 5 * missed)[..., None] + [-1, 1]
        matches = match(detections, objects, [0.5])
        groups = coverage_by_group(
            matches, coverage, names, None, Bootstrap(Scenes(np.arange(count)), 200)
        )
        alarms += any(group["flagged"] for group in groups)
    assert alarms <= draws / 20


def test_precision_and_recall_by_hand():
    boxes = np.arange(4)[:, None] * 20.0 + [0, 0, 10, 10]
    objects = objects_table([[dict(bbox=box, bbox_label=0) for box in boxes[[0, 2, 3]]]])
    zeros = np.zeros(3, int)
    detections = table(
        images=zeros, labels=zeros, bboxes=boxes[:3], scores=np.array([0.9, 0.6, 0.3])
    )
    curves = precision_and_recall(match(detections, objects))
    at = [19, 49, 79]  # 0.2, 0.5 and 0.8
    assert curves["precision"][at] == pytest.approx([2 / 3, 1 / 2, 1])
    assert curves["recall"][at] == pytest.approx([2 / 3, 1 / 3, 1 / 3])


def test_a_model_that_detects_nothing_scores_zero(demo_dir, tmp_path):
    stored = torch.load(demo_dir / "model.pth")
    for name, value in stored["state_dict"].items():
        if "convs_pred" in name:
            value.fill_(-20 if name.endswith("bias") else 0)
    torch.save(stored, tmp_path / "blind.pth")
    files = (tmp_path / "blind.pth", demo_dir / "scenes" / "val.json")
    main(["evaluate", *map(str, files), "--out", str(tmp_path)])
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["mAP"]["value"] == 0 and results["objects"] > 0
    assert "finds none of the objects" in (tmp_path / "report.html").read_text()
