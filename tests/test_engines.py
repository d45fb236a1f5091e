import copy
import shutil

import numpy as np
import pytest
import torch
from helpers import ROOT

from wlu_mmdet import Predictor
from wlu_mmdet.cli import main
from wlu_mmdet.engine.inference import LONG_JOB, InOnnxRuntime

pytest.importorskip("onnxruntime")


@pytest.mark.parametrize("name", ["calibrated", "upgraded"])
def test_onnx_runtime_takes_over_and_gives_what_a_release_stored(name):
    folder = ROOT / "tests" / "released" / "0.1.0"
    predictor = Predictor(folder / name / "model.pth", device="cpu")
    predictor([np.zeros((70, 128, 3), np.uint8)] * 4)
    for _ in range(2):  # a shape is checked when it recurs
        predictor(np.zeros((70, 128, 3), np.uint8)), predictor([folder / "scene.png"] * 3)
    clone = copy.deepcopy(predictor)
    predictor.model.extract_feat.method = predictor.model.bbox_head.forward.method = None
    expected = torch.load(folder / name / "detections.pth")
    for each in (predictor, clone):
        actual = each([folder / "scene.png"] * 3)[2]
        torch.testing.assert_close({k: actual[k] for k in expected}, expected, atol=2e-3, rtol=1e-4)


@pytest.mark.parametrize(
    "method",
    [lambda x: x + int(x.size(2)), lambda x: torch.special.bessel_j0(x)],
    ids=["holds for one shape", "has no form in ONNX"],
)
@torch.no_grad()
def test_a_network_that_does_not_trace_stays_with_torch(method):
    engine = InOnnxRuntime(torch.nn.Identity(), method)
    for side in (2, 2, 2, 3, 3, 3, 2, 3):
        images = torch.rand(4, 1, side, side)
        torch.testing.assert_close(engine(images), method(images))
    assert engine.session is None


@pytest.mark.parametrize(
    ("count", "options", "expected"),
    [(LONG_JOB, [], True), (20, [], False), (LONG_JOB, ["--engine=torch"], False)],
)
def test_the_command_takes_it_for_long_jobs(count, options, expected, monkeypatch, tmp_path):
    folder, runs, run = ROOT / "tests" / "released" / "0.1.0", [], InOnnxRuntime._run
    monkeypatch.setattr(InOnnxRuntime, "_run", lambda *args: runs.append(1) or run(*args))
    images = [shutil.copy(folder / "scene.png", f"{tmp_path}/{i}.png") for i in range(count)]
    model, out = str(folder / "calibrated" / "model.pth"), str(tmp_path / "out")
    main(["predict", model, *images, "--out", out, "--device=cpu", "--no-pictures", *options])
    assert bool(runs) == expected


def test_bfloat16_moves_confident_boxes_by_under_a_pixel(demo_dir):
    scene = demo_dir / "scenes" / "val" / "0001.png"
    exact, fast = (
        Predictor(demo_dir / "model.pth", engine=name)(scene) for name in ("torch", "bfloat16")
    )
    distances = torch.cdist(exact.bboxes[exact.scores > 0.3], fast.bboxes, p=torch.inf).amin(1)
    assert 0 < distances.max() < 1
    assert fast.edge_intervals.dtype == torch.float32
