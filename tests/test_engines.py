import copy
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import ROOT, run

from wlu_mmdet import Predictor
from wlu_mmdet.cli import main
from wlu_mmdet.engine import onnx
from wlu_mmdet.engine.inference import LONG_JOB
from wlu_mmdet.engine.onnx import OnnxFunction, OnnxUnsupported, other_shapes

pytest.importorskip("onnxruntime")

RELEASED = ROOT / "tests" / "released" / "0.1.0"
MODEL, SCENE = RELEASED / "calibrated" / "model.pth", RELEASED / "scene.png"


@pytest.fixture
def runs(monkeypatch):
    """A list that grows with each call into ONNX Runtime."""
    calls, call = [], OnnxFunction.__call__
    monkeypatch.setattr(OnnxFunction, "__call__", lambda *args: calls.append(1) or call(*args))
    return calls


@pytest.mark.parametrize("name", ["calibrated", "upgraded"])
def test_onnx_runtime_gives_what_a_release_stored_from_the_first_image(name, runs):
    predictor = Predictor(RELEASED / name / "model.pth", device="cpu")
    assert predictor.engine == "onnxruntime"
    runs.clear()
    predictor(np.zeros((70, 128, 3), np.uint8))
    assert len(runs) == 1
    expected = torch.load(RELEASED / name / "detections.pth")
    for each in (predictor, copy.deepcopy(predictor)):
        actual = each([SCENE] * 3)[2]
        torch.testing.assert_close({k: actual[k] for k in expected}, expected, atol=2e-3, rtol=1e-4)


@pytest.mark.parametrize("engine", ["onnxruntime", "torch"])
def test_new_weights_reach_a_warm_predictor(engine, tmp_path):
    predictor, checkpoint = Predictor(MODEL, device="cpu", engine=engine), torch.load(MODEL)
    before = predictor([SCENE] * 8)[0]
    weights = predictor.model.state_dict()
    checkpoint["state_dict"] = {k: v * 1.05 if "conv" in k else v for k, v in weights.items()}
    torch.save(checkpoint, tmp_path / "other.pth")
    predictor.model.load_state_dict(checkpoint["state_dict"])
    expected = Predictor(tmp_path / "other.pth", device="cpu", engine="torch")(SCENE)
    torch.testing.assert_close(predictor(SCENE).bboxes[:3], expected.bboxes[:3], atol=0.01, rtol=0)
    assert not torch.allclose(before.bboxes[:3], expected.bboxes[:3], atol=0.01)


def test_hooks_work_in_torch():
    predictor, shapes = Predictor(MODEL, device="cpu", engine="torch"), []
    predictor.model.backbone.register_forward_pre_hook(lambda _, x: shapes.append(x[0].shape))
    predictor(SCENE)
    assert shapes == [(1, 3, 128, 128)]


def test_threads_that_share_a_new_predictor_all_use_onnx_runtime(runs):
    predictor = Predictor(MODEL, device="cpu")
    runs.clear()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(predictor, [SCENE] * 16))
    assert len(runs) == 16
    assert all(torch.equal(each.edge_intervals, results[0].edge_intervals) for each in results)


def test_a_forked_child_predicts_and_exits(tmp_path):
    code = f"""
import os, signal, sys, torch
from wlu_mmdet import Predictor
from wlu_mmdet.engine import onnx
opened = onnx.open_session
onnx.open_session = lambda graph, _: opened(graph, 2)  # with a thread that the child will lack
predictor = Predictor({str(MODEL)!r}, device="cpu")
count = len(predictor({str(SCENE)!r}))
if not os.fork():
    signal.alarm(60)
    sys.exit(len(predictor({str(SCENE)!r})) != count)
print("status", os.wait()[1])
"""
    assert "status 0" in run("-c", code, cwd=tmp_path, OMP_NUM_THREADS="1")


@pytest.mark.parametrize(
    "function",
    [lambda x: x + int(x.size(2)), lambda x: torch.special.bessel_j0(x)],
    ids=["holds for one shape", "has no form in ONNX"],
)
def test_a_network_that_does_not_trace_is_refused(function):
    with pytest.raises(OnnxUnsupported):
        OnnxFunction(torch.nn.Identity(), function, other_shapes(torch.rand(1, 1, 4, 4)))


def failing_with(error):
    def fail(*_, **__):
        raise error

    return fail


def test_auto_says_why_it_stays_with_torch(monkeypatch):
    monkeypatch.setattr(onnx, "traced", failing_with(RuntimeError("Unsupported op")))
    predictor = Predictor(MODEL, device="cpu")
    assert predictor.engine == "torch"
    assert predictor.network.note.endswith("Unsupported op")
    with pytest.raises(OnnxUnsupported):
        Predictor(MODEL, device="cpu", engine="onnxruntime")


@pytest.mark.parametrize(
    "error", [MemoryError(), RuntimeError("can't allocate memory"), NameError()]
)
def test_a_bug_or_a_lack_of_memory_is_not_a_reason_to_use_torch(error, monkeypatch):
    monkeypatch.setattr(onnx, "traced", failing_with(error))
    with pytest.raises(type(error)) as raised:
        Predictor(MODEL, device="cpu")
    assert raised.value is error


@pytest.mark.parametrize(
    ("count", "options", "engine"),
    [(LONG_JOB, [], "onnxruntime"), (20, [], "torch"), (LONG_JOB, ["--engine=torch"], "torch")],
)
def test_the_command_takes_it_for_long_jobs_and_says_so(
    count, options, engine, runs, tmp_path, capsys
):
    images = [shutil.copy(SCENE, f"{tmp_path}/{i}.png") for i in range(count)]
    out = str(tmp_path / "out")
    main(["predict", str(MODEL), *images, "--out", out, "--device=cpu", "--no-pictures", *options])
    assert bool(runs) == (engine == "onnxruntime")
    assert f"Engine: {engine}." in capsys.readouterr().out


def test_bfloat16_moves_confident_boxes_by_under_a_pixel(demo_dir):
    scene = demo_dir / "scenes" / "val" / "0001.png"
    exact, fast = (
        Predictor(demo_dir / "model.pth", engine=name)(scene) for name in ("torch", "bfloat16")
    )
    distances = torch.cdist(exact.bboxes[exact.scores > 0.3], fast.bboxes, p=torch.inf).amin(1)
    assert 0 < distances.max() < 1
    assert fast.edge_intervals.dtype == torch.float32
