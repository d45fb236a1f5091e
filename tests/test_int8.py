"""A calibration that is fitted through the quantised network."""

import re

import cv2
import pytest
import torch

from wlu_mmdet import Predictor, calibrate, evaluate, export, upgrade
from wlu_mmdet.apis.export import runtime
from wlu_mmdet.engine.onnx import open_session


@pytest.fixture(scope="module")
def quantised(demo_dir, tmp_path_factory):
    model, out = demo_dir / "model.pth", tmp_path_factory.mktemp("int8")
    return upgrade(model, config=demo_dir / "config.py", out=out, engine="int8", max_images=120)


def test_the_cost_is_stated_and_the_intervals_hold(quantised, demo_dir, tmp_path):
    assert abs(float(re.search(r"int8 changes mAP by (\S+)", str(quantised))[1])) < 2
    results = evaluate(
        quantised.files[1], demo_dir / "scenes" / "val.json", out=tmp_path, suspects=False
    )
    assert "Engine: int8." in results["notes"]
    assert results["intervals"]["groups"][0]["value"] == pytest.approx(0.905, abs=0.035)
    assert results["mAP"]["value"] > quantised.comparison.before["mAP"] - 1


def test_predictor_and_export_run_the_stored_graph(quantised, demo_dir, tmp_path):
    import onnx

    model, image = quantised.files[1], cv2.imread(str(demo_dir / "scenes" / "val" / "0001.png"))
    rounded, exact = Predictor(model, job_size=1), Predictor(model, engine="torch")
    assert rounded.engine == "int8" and "fitted in int8" in exact.network.note
    boxes = rounded(image).bboxes[:2]
    assert 0.01 < torch.cdist(boxes, exact(image).bboxes, p=1).amin(dim=1).max() < 4

    export(model, out=(file := tmp_path / "model.onnx"))
    nodes = onnx.load(file).graph.node
    assert {node.domain for node in nodes} == {""}
    assert any(node.op_type == "QuantizeLinear" for node in nodes)
    exported = torch.tensor(runtime.detect(open_session(file), image)["boxes"][:2])
    torch.testing.assert_close(exported.float(), boxes, atol=0.2, rtol=0)


def test_calibrating_again_keeps_int8_unless_told_otherwise(quantised, demo_dir, tmp_path):
    given = (quantised.files[1], demo_dir / "scenes" / "val.json")
    for engine, expected in dict(auto=True, torch=False).items():
        result = calibrate(*given, out=tmp_path / engine, engine=engine, max_images=20)
        assert bool(result.calibrator.int8_graph) == expected


def test_new_weights_end_it_and_a_float_model_has_none(quantised, demo_dir):
    predictor = Predictor(quantised.files[1])
    with torch.no_grad():
        next(predictor.model.parameters()).mul_(2)
    with pytest.warns(UserWarning), pytest.raises(ValueError, match="no int8 form"):
        predictor(demo_dir / "scenes" / "val" / "0001.png")
    with pytest.raises(ValueError, match="wlu calibrate --engine int8"):
        Predictor(demo_dir / "model.pth", engine="int8")
