"""What the benchmark compares is the same work. No test here asserts a time."""

import json
import sys

import numpy as np
import pytest
import torch
from mmcv.cnn import ConvModule

from wlu_mmdet import Predictor
from wlu_mmdet.cli import main
from wlu_mmdet.engine.inference import fold_batch_norm
from wlu_mmdet.engine.timing import median_seconds
from wlu_mmdet.experiments.benchmark import comparison, training
from wlu_mmdet.experiments.benchmark.postprocessing import RealOutputs

pytestmark = pytest.mark.slow


def test_the_command_prints_and_writes_its_rows(demo_dir, tmp_path, capsys, monkeypatch, device):
    monkeypatch.setattr(
        comparison, "median_seconds", lambda jobs, where, _: median_seconds(jobs, where, 1)
    )
    monkeypatch.setattr(training, "_SIZE", 64)
    monkeypatch.setitem(sys.modules, "ensemble_boxes", None)  # importing it takes seconds
    files = [str(demo_dir / name) for name in ("config.py", "model.pth")]
    options = ["--parts", "training", "postprocessing", "model", "--device", device]
    main(["benchmark", *files, *options, "--json", str(tmp_path / "out.json")])
    rows, printed = (
        json.loads((tmp_path / "out.json").read_text())["comparisons"],
        capsys.readouterr().out,
    )
    assert len([row for row in rows if "bfloat16" not in row["work"]]) == 7
    for row in rows:
        assert row["ratio"] == pytest.approx(row["ms"] / row["reference_ms"])
        assert f"{row['ratio']:.3f}" in printed


def test_both_sides_find_the_same_objects(demo_dir):
    predictor = Predictor(demo_dir / "model.pth", device="cpu")
    outputs = RealOutputs(predictor.model, [predictor.prepare(demo_dir / "scenes/val/0001.png")])
    (ours,), (stock,) = outputs.ours(), outputs.stock()
    assert ours.edge_intervals.shape[1:] == (4, 2)
    assert torch.cdist(ours.bboxes[:3], stock.bboxes[:4]).amin(dim=1).max() < 4
    assert len(outputs.best_candidates(1000)) == 1000


def test_jobs_are_interleaved_after_a_warm_up():
    order = []
    median_seconds([lambda: order.append("a"), lambda: order.append("b")], torch.device("cpu"), 2)
    assert "".join(order) == "ababab"


def test_peak_memory_counts_tensors_and_arrays():
    def job():
        for _ in range(3):
            torch.zeros(10**6), np.zeros(10**6)

    assert comparison.peak_bytes(job, torch.device("cpu")) == pytest.approx(12e6, rel=0.01)


def test_folding_keeps_the_outputs_of_blocks_that_share_a_convolution():
    blocks = torch.nn.Sequential(*(ConvModule(3, 3, 1, norm_cfg=dict(type="BN")) for _ in range(2)))
    blocks[1].conv, images = blocks[0].conv, torch.randn(4, 3, 5, 5) + 1
    blocks(images)  # gives each its own statistics
    folded = fold_batch_norm(blocks.eval())
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in folded.modules())
    torch.testing.assert_close(folded(images), blocks(images))
