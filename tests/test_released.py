"""What a release stored gives the same results ever after. Never rewrite these fixtures."""

import json
from pathlib import Path

import cv2
import pytest
import torch
from helpers import open_model
from mmdet.apis import inference_detector

from wlu_mmdet import Calibrator, Predictor
from wlu_mmdet.apis.export import runtime
from wlu_mmdet.cli import main
from wlu_mmdet.engine.onnx import open_session

pytestmark = pytest.mark.slow

MODELS = sorted(file.parent for file in Path(__file__).parent.glob("released/*/*/model.pth"))


@pytest.fixture(params=MODELS, ids=lambda path: f"{path.parent.name}-{path.name}")
def stored(request):
    return request.param


def assert_as_stored(detections, stored):
    expected = torch.load(stored / "detections.pth")
    assert len(expected["edge_intervals"]) > 3
    actual = {name: detections[name] for name in expected}
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-4)


def test_through_predictor_and_through_mmdetection(stored):
    scene = stored.parent / "scene.png"
    assert_as_stored(Predictor(stored / "model.pth", device="cpu")(scene), stored)
    assert_as_stored(inference_detector(open_model(stored), str(scene)).pred_instances, stored)


def test_other_settings_void_the_intervals(stored):
    model = open_model(stored, **{"model.data_preprocessor.std": [32, 32, 32]})
    with pytest.warns(UserWarning, match="data_preprocessor.std changed"):
        result = inference_detector(model, str(stored.parent / "scene.png"))
    assert "edge_intervals" not in result.pred_instances


def test_predictions_json_keeps_every_key_and_value(stored, tmp_path):
    files = map(str, (stored / "model.pth", stored.parent / "scene.png"))
    main(["predict", *files, "--out", str(tmp_path), "--score-thr", "0.1"])
    now, then = (json.loads((each / "predictions.json").read_text()) for each in (tmp_path, stored))
    assert (now["intervals"], now["failed"]) == (then["intervals"], then["failed"])
    for name, counts in then["images"][0].get("counts", {}).items():
        assert now["images"][0]["counts"][name] == pytest.approx(counts, abs=0.01)
    pairs = zip(now["images"][0]["detections"], then["images"][0]["detections"], strict=True)
    for actual, expected in pairs:
        assert actual["class"] == expected.pop("class")
        torch.testing.assert_close({k: actual[k] for k in expected}, expected, atol=2e-3, rtol=1e-4)


@pytest.mark.parametrize("graph", sorted(Path(__file__).parent.glob("released/*/*/model.onnx")))
def test_an_exported_graph_runs_by_its_metadata(graph):
    image = cv2.imread(str(graph.parents[1] / "scene.png"))
    boxes = runtime.detect(open_session(graph), image)["boxes"]
    expected = torch.load(graph.parent / "detections.pth")["bboxes"]
    torch.testing.assert_close(torch.tensor(boxes).float(), expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("file", sorted(Path(__file__).parent.glob("released/*/*/*.safetensors")))
def test_a_calibration_file_gives_what_it_gave(file):
    call = torch.load(file.with_name("call.pth"))
    result = Calibrator.load(file)(*call["given"]).columns()
    assert Calibrator.load(file).thresholds(recall=0.3) == call["thresholds"]
    actual = {name: result[name] for name in call["result"]}
    torch.testing.assert_close(actual, call["result"], atol=2e-3, rtol=1e-4)
