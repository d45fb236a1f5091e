"""Any detector, through its COCO results file or its boxes, without MMDetection."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, run
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from safetensors import safe_open
from safetensors.torch import save_file

from wlu_mmdet import Calibrator, calibrate, evaluate
from wlu_mmdet.cli import main

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs" / "results-files.md").read_text()
CATEGORIES = [dict(id=7, name="cat"), dict(id=3, name="dog")]


def simulated(count, seed):
    """Return results and labels. A dog's edges are three times as vague as a cat's."""
    rng, results, annotations = np.random.default_rng(seed), [], []
    for image, cell in np.ndindex(count, 4):
        category, size = CATEGORIES[cell % 2]["id"], rng.uniform(40, 120, 2)
        start = np.array([20 + 150 * cell, rng.uniform(20, 300)])
        corners = np.hstack([start, start + size])
        corners += rng.normal(0, 0.01 if category == 7 else 0.03, 4) * np.tile(size, 2)
        box = [*corners[:2], *(corners[2:] - corners[:2])]
        results.append(dict(image_id=image, category_id=category, bbox=box, score=rng.random()))
        if rng.random() < 0.3 + 0.7 * results[-1]["score"]:
            truth = dict(bbox=[*start, *size], area=size.prod(), iscrowd=0, id=len(annotations) + 1)
            annotations.append(dict(truth, image_id=image, category_id=category))
    images = [dict(id=i, file_name=f"{i}.png", width=640, height=480) for i in range(count)]
    return results, dict(info={}, images=images, categories=CATEGORIES, annotations=annotations)


def written(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return [str(folder / f"{name}.json") for name in files]


def by_image(records, count):
    images = [dict(boxes=[], scores=[], labels=[]) for _ in range(count)]
    for record in records:
        (x, y, width, height), image = record["bbox"], images[record["image_id"]]
        image["boxes"].append([x, y, x + width, y + height])
        image["scores"].append(record.get("score", 1))
        image["labels"].append(record["category_id"])
    return images


@pytest.fixture(scope="module")
def calibration(tmp_path_factory):
    folder, (results, labels) = tmp_path_factory.mktemp("calibration"), simulated(200, 0)
    return calibrate(*written(folder, results=results, labels=labels), out=folder).files[0]


def test_the_documented_commands_need_neither_mmdetection_nor_opencv(tmp_path):
    (blocked := tmp_path / "blocked").mkdir()
    for name in ("mmdet", "mmcv", "mmengine", "cv2", "pycocotools"):
        (blocked / f"{name}.py").write_text(f"raise ModuleNotFoundError('{name}')")
    (results, labels), (new_results, new_labels) = simulated(120, 0), simulated(150, 1)
    written(tmp_path, results=results, labels=labels, new_results=new_results)
    written(tmp_path, new_labels=new_labels, new_images=dict(images=new_labels["images"]))
    Image.new("RGB", (640, 480)).save(tmp_path / "0.png")
    path = f"{Path(sys.executable).parent}:/usr/bin:/bin"
    commands = re.search(r"```bash\n(.*?)```", PAGE, re.DOTALL)[1]
    commands += "python -c 'from wlu_mmdet import Calibrator'"
    run("-ec", commands, cwd=tmp_path, python="bash", PYTHONPATH=str(blocked), PATH=path)

    report = json.loads((tmp_path / "report" / "results.json").read_text())
    assert report["intervals"]["groups"][0]["value"] == pytest.approx(0.905, abs=0.025)
    assert report["calibrated_on"] == 0
    images = json.loads((tmp_path / "predictions" / "predictions.json").read_text())["images"]
    assert [image["picture"] for image in images] == ["pictures/0.jpg", *[None] * 149]
    names = {(d["class"], d["category_id"]) for image in images for d in image["detections"]}
    assert names == {("cat", 7), ("dog", 3)}


def test_the_documented_lines_for_another_framework(tmp_path, monkeypatch):
    results, labels = simulated(100, 0)
    detections = [{k: torch.tensor(v) for k, v in each.items()} for each in by_image(results, 100)]
    images = [Image.new("1", (640, 480)) for _ in range(100)]
    found = {id(image): each for image, each in zip(images, detections, strict=True)}
    names = dict(images=images, new_image=images[0], targets=by_image(labels["annotations"], 100))
    monkeypatch.chdir(tmp_path)
    names["detect"] = lambda image: found[id(image)]
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], names)

    loaded, inside = Calibrator.load("calibration.safetensors"), []
    again = loaded(*detections[0].values(), (640, 480))
    assert torch.equal(again.edge_intervals, names["result"].edge_intervals)
    results, labels = simulated(300, 1)
    pairs = zip(by_image(results, 300), by_image(labels["annotations"], 300), strict=True)
    for given, truth in pairs:
        result = loaded(*given.values(), (640, 480), level=0.8)
        assert result.scores.tolist() == pytest.approx(given["scores"])  # in the order given
        for box in torch.tensor(truth["boxes"]):
            low, high = result.edge_intervals[(result.bboxes - box).abs().sum(1).argmin()].T
            inside += ((low <= box) & (box <= high)).tolist()
    assert np.mean(inside) == pytest.approx(0.81, abs=0.035)


def test_map_is_pycocotools(tmp_path):
    files = written(tmp_path, **dict(zip(["results", "labels"], simulated(40, 2), strict=True)))
    truth = COCO(files[1])
    reference = COCOeval(truth, truth.loadRes(files[0]), "bbox")
    reference.evaluate(), reference.accumulate(), reference.summarize()
    results = evaluate(*files, out=tmp_path / "out")
    assert results["mAP"]["value"] == pytest.approx(100 * reference.stats[0], abs=1e-6)
    assert results["intervals"] is None


def test_classes_are_matched_by_name_and_the_call_equals_the_command(calibration, tmp_path):
    results, labels = simulated(3, 3)
    expected = Calibrator.load(calibration)(*by_image(results, 3)[2].values(), (640, 480))
    labels["categories"], labels["annotations"] = (
        [dict(id=7, name="Dog"), dict(id=3, name="cat")],
        [],
    )
    results = [dict(each, category_id=10 - each["category_id"]) for each in results]
    files, options = written(tmp_path, results=results, labels=labels), ["--score-thr", "0"]
    main(["predict", *files, "--calibration", str(calibration), "--out", str(tmp_path), *options])
    listed = json.loads((tmp_path / "predictions.json").read_text())["images"][2]["detections"]
    order = expected.scores.argsort(descending=True)
    assert [each["category_id"] for each in listed] == (10 - expected.labels[order]).tolist()
    actual = torch.tensor([each["edge_intervals"] for each in listed])
    torch.testing.assert_close(actual, expected.edge_intervals[order], atol=2e-3, rtol=0)


def test_the_calibrations_own_images_are_counted(calibration, tmp_path):
    files = written(tmp_path, **dict(zip(["results", "labels"], simulated(5, 0), strict=True)))
    assert evaluate(*files, calibration=calibration, out=tmp_path / "out")["calibrated_on"] == 5


def as_corners(record):
    x, y, width, height = record["bbox"]
    return dict(record, bbox=[x, y, x + width, y + height])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda r: dict(r, image_id=r["image_id"] + 1), "image_id, 20, is not in .* 4 of 80"),
        (lambda r: dict(r, category_id=0), "category_id, 0, is not in .* begin with 7, 3"),
        (lambda r: dict(r, score=100 * r["score"]), "Scores must be in 0..1"),
        (lambda r: dict(r, score=float("nan")), "NaN"),
        (lambda r: dict(r, bbox=[value / 640 for value in r["bbox"]]), "normalised to 0..1"),
        (lambda r: dict(r, bbox=[3 * value for value in r["bbox"]]), "outside their image"),
        (as_corners, "look like x1, y1, x2, y2"),
        (lambda r: dict(r, bbox=r["bbox"][:3]), "each bbox four"),
        (lambda r: {k: v for k, v in r.items() if k != "score"}, "record 0: it lacks 'score'"),
    ],
)
def test_results_that_cannot_be_right_get_their_cause(change, message, tmp_path):
    results, labels = simulated(20, 0)
    files = written(tmp_path, results=list(map(change, results)), labels=labels)
    with pytest.raises(SystemExit, match=rf"^wlu: .*results\.json.*{message}.*$"):
        main(["upgrade", *files, "--out", str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("evaluate labels.json results.json", "Give the results before the labels"),
        ("evaluate results.json .", "needs COCO labels"),
        ("evaluate results.json labels.json --calibration labels.json", "is not a calibration"),
        ("evaluate results.json labels.json --split val", "--split does not apply"),
        ("upgrade results.json labels.json --flip", "--flip does not apply"),
        ("predict results.json labels.json", "--calibration FILE"),
        ("export results.json", "not a checkpoint but a JSON file"),
        ("evaluate results.pkl labels.json", "outfile_prefix"),
    ],
)
def test_usual_mistakes_get_one_line_or_the_traceback(command, message, tmp_path, monkeypatch):
    written(tmp_path, **dict(zip(["results", "labels"], simulated(2, 0), strict=True)))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        main([*command.split(), "--out", "out"])
    with pytest.raises(ValueError, match=message):
        main([*command.split(), "--out", "out", "--traceback"])


def test_a_call_checks_its_input(calibration):
    calibrator, box = Calibrator.load(calibration), [[10, 10, 50, 50]]
    assert calibrator([], [], [], (640, 480)).edge_intervals.shape == (0, 4, 2)
    by_id, by_name = (calibrator(box, [0.5], [label], (640, 480)) for label in (3, "dog"))
    assert torch.equal(by_id.edge_intervals, by_name.edge_intervals)
    with pytest.raises(ValueError, match=r"label 0 is unknown.* \[7, 3\]"):
        calibrator(box, [0.5], [0], (640, 480))
    with pytest.raises(ValueError, match="normalised"):
        calibrator([[0.1, 0.1, 0.5, 0.5]], [0.5], [3], (640, 480))
    assert by_name[by_name.scores > 0].labels.tolist() == ["dog"]
    assert len(by_id[by_id.scores > 0.9]) == 0
    with pytest.raises(ValueError, match=r"A size is \(width, height\)"):
        calibrator([[500, 10, 630, 50]], [0.5], [3], (480, 640))
    with pytest.raises(RuntimeError, match="not fitted"):
        Calibrator()(box, [0.5], [3], (640, 480))


def test_a_fit_that_cannot_be_right_is_refused_and_changes_nothing(calibration):
    calibrator, (results, labels) = Calibrator.load(calibration), simulated(30, 4)
    detections, targets = by_image(results, 30), by_image(labels["annotations"], 30)
    elsewhere = [dict(each, boxes=np.divide(each["boxes"], 3)) for each in detections]
    with pytest.raises(ValueError, match=r"Only 0 of \d+ objects match"):
        calibrator.fit(elsewhere, targets, [(640, 480)] * 30)
    unscored = [dict(boxes=each["boxes"], labels=each["labels"]) for each in targets]
    with pytest.raises(ValueError, match="needs `scores`"):
        calibrator.fit(unscored, detections, [(640, 480)] * 30)
    assert calibrator.settings == Calibrator.load(calibration).settings


def test_few_boxes_claim_no_exact_coverage(tmp_path):
    results, labels = simulated(4, 0)
    note = calibrate(*written(tmp_path, results=results, labels=labels), out=tmp_path).notes[-1]
    low, high = map(float, re.findall(r"([\d.]+)%", note))
    assert high - low > 10


def test_images_that_are_ambiguous_or_of_another_size_are_not_drawn(calibration, tmp_path, capsys):
    files = written(tmp_path, **dict(zip(["results", "labels"], simulated(1, 0), strict=True)))
    for folder in ("a", "b"):
        (tmp_path / folder).mkdir()
        Image.new("RGB", (64, 48)).save(tmp_path / folder / "0.png")
    command = ["predict", *files, "--calibration", str(calibration), "--out", f"{tmp_path}/out"]
    for options in ([], ["--images", f"{tmp_path}/a", "--overwrite"]):
        main([*command, *options])
        assert not (tmp_path / "out" / "pictures").exists()
    assert "not of its stated size" in capsys.readouterr().out


def test_the_file_has_its_settings_as_metadata_and_a_later_format_is_refused(calibration, tmp_path):
    with safe_open(calibration, "pt") as file:
        metadata = file.metadata()
    assert json.loads(metadata["settings"])["classes"] == ["cat", "dog"]
    save_file({}, tmp_path / "later.safetensors", dict(metadata, format_version="99"))
    with pytest.raises(ValueError, match="has format 99"):
        Calibrator.load(tmp_path / "later.safetensors")
