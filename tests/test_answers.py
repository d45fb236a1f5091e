"""Thresholds for a target, counts, drift and comparisons, on a simulated and on a real detector."""

import json
import re
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import ROOT
from simulated import SIZE, write

from wlu_mmdet import Calibrator, Predictor, calibrate, evaluate, export
from wlu_mmdet.apis.export import runtime
from wlu_mmdet.cli import main
from wlu_mmdet.core.accuracy import confusion
from wlu_mmdet.core.calibration import ensemble
from wlu_mmdet.core.labelled import objects_table
from wlu_mmdet.core.matching import match
from wlu_mmdet.engine.onnx import open_session

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def calibration(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibration")
    return calibrate(*write(folder, "calib", 300), out=folder).files[0]


def predict(files, out, *options):
    main(["predict", *map(str, files), "--out", str(out), "--overwrite", *map(str, options)])
    return json.loads((out / "predictions.json").read_text())


@pytest.mark.filterwarnings("ignore:.*cannot reach")
def test_targets_are_met_on_new_images_nine_times_in_ten(tmp_path, monkeypatch):
    monkeypatch.setattr(ensemble, "_STEPS", 5)
    new, margins = write(tmp_path, "new", 1500, seed=99), dict(recall=[], precision=[])
    results = evaluate(*new, out=tmp_path / "report", suspects=False)
    curves = results["classes"][0]["curves"]
    for seed in range(20):
        files = write(tmp_path, "calib", 140, seed=seed)  # about 500 cars
        calibrator = calibrate(*files, out=tmp_path, overwrite=True).calibrator
        for name, target in dict(recall=0.7, precision=0.9).items():
            threshold = calibrator.thresholds(**{name: target})[1]
            margins[name].append(
                np.interp(threshold, curves["threshold"], np.array(curves[name], float)) - target
            )
    for each in margins.values():
        assert np.mean(np.array(each) >= 0) >= 0.85
        assert 0 < np.mean(each) < 0.05


def test_a_class_that_cannot_reach_the_target_keeps_all_boxes(calibration, tmp_path, capsys):
    files = write(tmp_path, "new", 20, seed=1)
    written = predict(files, tmp_path / "out", "--calibration", calibration, "--recall", 0.95)
    reach = (
        r"'car' cannot reach a recall of 95%.* can reach a recall of 7\d%, at a precision of 7\d%"
    )
    assert re.search(reach, capsys.readouterr().out)
    assert written["thresholds"] == dict(car=0, van=0)
    given = json.loads(Path(files[0]).read_text())
    assert sum(len(image["detections"]) for image in written["images"]) == len(given)


def test_predict_evaluate_and_the_calibrator_use_the_same_thresholds(calibration, tmp_path):
    files, calibrator = write(tmp_path, "new", 200, seed=1), Calibrator.load(calibration)
    expected = calibrator.thresholds(recall=0.6)
    written = predict(files, tmp_path / "out", "--calibration", calibration, "--recall", 0.6)
    given = json.loads(Path(files[0]).read_text())
    passing = [each for each in given if each["score"] >= expected[each["category_id"]]]
    assert 0 < sum(len(image["detections"]) for image in written["images"]) == len(passing)

    chosen = evaluate(*files, out=tmp_path, calibration=calibration, recall=0.6)["thresholds"]
    assert [row["threshold"] for row in chosen["classes"]] == list(expected.values())
    assert 0.6 < chosen["recall"]["value"] < 0.7

    boxes, scores = [[0, 0, 50, 50]] * 3, [expected[1] - 0.01, 0.99, expected[1] + 0.01]
    assert calibrator(boxes, scores, [1, 1, 1], SIZE, recall=0.6).rows.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--recall 0.5 --precision 0.5", "either a recall or a precision"),
        ("--recall 90", "between 0 and 1"),
        ("--recall 0.5 --score-thr 0", "--score-thr does not apply"),
    ],
)
def test_thresholds_that_contradict_are_refused(options, message, calibration, tmp_path):
    with pytest.raises(SystemExit, match=message):
        predict(
            write(tmp_path, "a", 2),
            tmp_path / "out",
            "--calibration",
            calibration,
            *options.split(),
        )
    assert not (tmp_path / "out").exists()


def test_counts_allow_for_missed_objects_whatever_the_threshold(calibration, tmp_path):
    files = write(tmp_path, "new", 600, seed=2)
    low, high = (
        predict(files, tmp_path / "out", "--calibration", calibration, "--score-thr", score)
        for score in (0, 0.9)
    )
    assert [each["counts"] for each in low["images"]] == [each["counts"] for each in high["images"]]
    objects = json.loads(Path(files[1]).read_text())["annotations"]
    for label, name in enumerate(("car", "van"), 1):
        truth = np.bincount(
            [o["image_id"] - 1 for o in objects if o["category_id"] == label], None, 600
        )
        estimates, lows, highs = np.array([image["counts"][name] for image in low["images"]]).T
        inside = (lows <= truth) & (truth <= highs)
        assert inside[truth > 0].mean() > 0.88 and inside.mean() > 0.88
        assert (highs - lows).mean() < 3
        total, least, most = low["counts"][name]
        assert (
            total == pytest.approx(estimates.sum(), abs=0.5) == pytest.approx(truth.sum(), rel=0.06)
        )
        assert 0.85 * total < least <= truth.sum() <= most < 1.15 * total

    first = [each for each in json.loads(Path(files[0]).read_text()) if each["image_id"] == 1]
    boxes = [np.cumsum(np.reshape(each["bbox"], (2, 2)), axis=0).ravel() for each in first]
    columns = ([each[key] for each in first] for key in ("score", "category_id"))
    counts = Calibrator.load(calibration).count(boxes, *columns, SIZE)
    assert counts[1] == pytest.approx(low["images"][0]["counts"]["car"], abs=2e-3)


def test_drift_is_found_and_named(calibration, tmp_path, capsys):
    options = (tmp_path / "out", "--calibration", calibration)
    drift = predict(write(tmp_path, "a", 100, seed=3, recall=0.5), *options)["drift"]
    assert drift["detected"] and drift["moved"]["objects"] == pytest.approx(-0.35, abs=0.12)
    assert re.search(r"\d\d% fewer objects.*run wlu evaluate", capsys.readouterr().out)
    assert "drift" not in predict(write(tmp_path, "a", 49, seed=3, recall=0.5), *options)


@pytest.mark.parametrize(("scenes", "frames"), [(60, 1), (1, 60), (4, 15)])
def test_unchanged_images_and_videos_seldom_raise_the_alarm(scenes, frames, calibration, tmp_path):
    options = (tmp_path / "out", "--calibration", calibration)
    runs = (write(tmp_path, "a", scenes, frames, seed=seed, speed=2) for seed in range(10, 30))
    assert sum(predict(files, *options)["drift"]["detected"] for files in runs) <= 2


def test_the_paired_difference(tmp_path, capsys):
    better = write(tmp_path, "a", 100)
    worse, _ = write(tmp_path, "b", 100, bias=0.03)
    alone = [
        evaluate(f, better[1], out=tmp_path, overwrite=True)["mAP"] for f in (better[0], worse)
    ]
    main(["evaluate", *better, "--against", worse, "--out", str(tmp_path), "--overwrite"])
    against = json.loads((tmp_path / "results.json").read_text())["against"]
    assert against["mAP"]["value"] == pytest.approx(alone[0]["value"] - alone[1]["value"])
    assert against["mAP"]["low"] > 0 and alone[0]["low"] < alone[1]["high"]
    by_class = [row["mAP"]["value"] for row in against["classes"]]
    assert np.mean(by_class) == pytest.approx(against["mAP"]["value"])
    assert "This model is better." in capsys.readouterr().out


def test_the_confusion_matrix_by_hand():
    boxes = np.arange(4)[:, None] * 20.0 + [0, 0, 10, 10]
    objects = objects_table([[dict(bbox=box, bbox_label=0) for box in boxes[:3]]])
    detections = objects[np.zeros(4, int)].replace(bboxes=boxes, labels=np.array([0, 1, 0, 1]))
    matches = match(detections.replace(scores=np.array([0.9, 0.8, 0.1, 0.7])), objects)
    pairs = confusion(matches, matches.detections.scores > 0.5, ["cat", "dog"])
    assert {(each["truth"], each["predicted"]): each["count"] for each in pairs} == {
        ("cat", "cat"): 1,
        ("cat", "dog"): 1,
        ("cat", None): 1,
        (None, "dog"): 1,
    }


def test_groups_are_named_and_sorted_and_a_test_split_is_kept_apart(tmp_path, capsys):
    files = write(tmp_path, "test", 120, name="{scene}_<b>{hash}.jpg")
    main(["evaluate", *files, "--group-by", r"^(?P<height>\d\d?)\d_", "--out", str(tmp_path)])
    groups = json.loads((tmp_path / "results.json").read_text())["groups"]
    assert [row["name"] for row in groups] == ["(other)", *(f"height {i}" for i in range(1, 12))]
    assert all(row["recall"]["low"] < row["recall"]["value"] for row in groups)
    assert all(row["mAP_interval"]["low"] < row["mAP"] for row in groups)
    assert "wlu calibrate" not in (printed := capsys.readouterr().out) and "test split" in printed


def test_a_checkpoint_through_predict_python_and_onnx(demo_dir, tmp_path):
    model, folder = demo_dir / "model.pth", demo_dir / "scenes" / "val"
    written = predict(
        [model, folder], tmp_path / "out", "--precision", 0.9, "--no-pictures", "--engine", "torch"
    )
    objects = json.loads((demo_dir / "scenes" / "val.json").read_text())["annotations"]
    _, least, most = written["counts"]["warm"]
    assert least <= sum(each["category_id"] == 1 for each in objects) <= most < 1.2 * least
    assert written["drift"]["scenes"] == len(written["images"])

    predictor = Predictor(model, engine="torch", precision=0.9)
    assert predictor.thresholds == pytest.approx(written["thresholds"])
    export(model, out=tmp_path / "model.onnx", precision=0.9)
    session, everything = open_session(tmp_path / "model.onnx"), Predictor(model, engine="torch")
    for image in written["images"][:6]:
        count, pixels = len(image["detections"]), cv2.imread(image["path"])
        assert len(predictor(pixels)) == len(runtime.detect(session, pixels)["scores"]) == count
        assert predictor.count(pixels)["cool"] == pytest.approx(image["counts"]["cool"], abs=0.01)
    assert sum(
        len(everything(each["path"])) - len(each["detections"]) for each in written["images"][:6]
    )

    (changed := tmp_path / "dark").mkdir()
    for file in sorted(folder.iterdir())[:60]:
        cv2.imwrite(str(changed / file.name), cv2.imread(str(file)) // 6)
    assert predict([model, changed], tmp_path / "out", "--no-pictures")["drift"]["detected"]


def test_an_older_calibration_says_to_calibrate_again(tmp_path, capsys):
    model = ROOT / "tests/released/0.2.0/calibrated/model.pth"
    files = [model, shutil.copy(model.parents[1] / "scene.png", tmp_path)]
    assert "counts" not in predict(files, tmp_path / "out")
    assert "calibrate again" in capsys.readouterr().out
    with pytest.raises(SystemExit, match=r"older release.*calibrate again"):
        predict(files, tmp_path / "out", "--recall", 0.5)
