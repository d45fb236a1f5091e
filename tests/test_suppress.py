import math
import sys

import pytest
import torch
from helpers import ROOT, clustered, instances, iou, needs_cuda, run
from mmcv.ops import batched_nms, nms

from wlu_mmdet import MNMS
from wlu_mmdet.postprocess.nms import cpu, gpu
from wlu_mmdet.postprocess.suppress import NMS, SoftNMS, VarianceMNMS, VarianceVoting

EXAMPLE = instances(
    [[187, 82, 337, 317], [150, 67, 305, 282], [246, 121, 368, 304]], [0.9, 0.75, 0.8]
)


@pytest.fixture(params=["cpu", "cpu with the GPU's code", pytest.param("cuda", marks=needs_cuda)])
def device(request, monkeypatch):
    if "GPU" in request.param:
        monkeypatch.setattr(cpu, "find_leaders", gpu.find_leaders)
    return request.param.split()[0]


def literal_mnms(candidates, threshold):
    """The paper's algorithm, step by step."""
    boxes, scores, labels = (candidates[key].tolist() for key in ("bboxes", "scores", "labels"))
    remaining = sorted(range(len(boxes)), key=lambda i: -scores[i])
    survivors, fused = [], []
    while remaining:
        best = remaining[0]
        overlaps = {i: iou(boxes[best], boxes[i]) for i in remaining if labels[i] == labels[best]}
        weights = {i: scores[i] * o for i, o in overlaps.items() if o > threshold or i == best}
        total = sum(weights.values())
        fused.append([sum(w * boxes[i][k] for i, w in weights.items()) / total for k in range(4)])
        survivors.append(best)
        remaining = [i for i in remaining if i not in weights]
    return survivors, torch.tensor(fused)


def per_class_nms(candidates, threshold):
    kept = []
    for label in candidates.labels.unique():
        members = candidates[candidates.labels == label]
        kept += members.index[nms(members.bboxes, members.scores, threshold)[1]].tolist()
    return sorted(kept)


@pytest.mark.parametrize(
    ("threshold", "boxes", "scores"),
    [
        (0.4, [[189.869, 86.196, 335.455, 305.879]], [0.9]),
        (0.45, [[175.743, 77.436, 327.264, 306.352], [246, 121, 368, 304]], [0.9, 0.8]),
    ],
)
def test_worked_example(threshold, boxes, scores, device):
    result = MNMS(threshold)(EXAMPLE.to(device))
    assert result.bboxes.device.type == device
    torch.testing.assert_close(result.bboxes.cpu(), torch.tensor(boxes), atol=1e-3, rtol=0)
    assert result.scores.tolist() == pytest.approx(scores)


@pytest.mark.parametrize("block", [10_000, 30], ids=["one block", "blocks"])
@pytest.mark.parametrize("seed", range(8))
def test_equals_the_papers_algorithm(seed, block, device, monkeypatch):
    monkeypatch.setattr(gpu, "_MAX_BOXES", block)
    monkeypatch.setattr(gpu, "_MAX_PAIRS", block * 4)
    candidates, threshold = clustered(200, classes=1 + seed, seed=seed), seed / 8
    if seed % 2:
        candidates.scores = (candidates.scores * 5).ceil() / 5  # ties
    survivors, boxes = literal_mnms(candidates, threshold)
    result = MNMS(threshold)(candidates.to(device)).cpu()
    assert result.index.tolist() == survivors
    assert torch.equal(result.scores, candidates.scores[survivors])
    torch.testing.assert_close(result.bboxes, boxes, atol=1e-4, rtol=0)


@pytest.mark.parametrize("suppress", [NMS, MNMS])
def test_survivors_are_exact_with_many_classes_on_a_large_image(suppress, device):
    candidates = clustered(4000, classes=1203, extent=30_000.0)
    expected = per_class_nms(candidates, 0.6)
    rounded = batched_nms(
        candidates.bboxes, candidates.scores, candidates.labels, dict(iou_threshold=0.6)
    )
    assert sorted(rounded[1].tolist()) != expected
    assert sorted(suppress(0.6)(candidates.to(device)).index.tolist()) == expected


@pytest.mark.parametrize("suppress", [NMS, MNMS, SoftNMS])
@pytest.mark.parametrize(
    ("boxes", "labels", "kept"),
    [
        ([], [], []),
        ([[0, 0, 9, 9]] * 2, [0, 0], [0]),
        ([[0, 0, 9, 9]] * 2, [0, 1], [0, 1]),
        ([[-9, -9, 0, 0], [-10, -10, -1, -1]], [0, 1], [0, 1]),
        ([[0, 0, torch.nan, 9], [0, 0, 9, 9], [0, 0, 9, 9]], [0, 1, 1], [1]),
        ([[0, 0, torch.inf, 9], [0, 0, 9, 9], [0, 0, 9, 9]], [0, 1, 1], [1]),
        ([[-3e38, 0, 3e38, 9], [0, 0, 9, 9], [0, 0, 9, 9]], [0, 1, 1], [0, 1]),
        ([[5, 5, 5, 5], [20, 20, 29, 29]], [0, 0], [0, 1]),
    ],
    ids=["empty", "tied", "classes", "negative", "nan", "inf", "huge", "no area"],
)
def test_awkward_boxes(suppress, boxes, labels, kept, device):
    candidates = instances(boxes, [0.5] * len(boxes), labels, index=torch.arange(len(boxes)))
    result = suppress(0.45)(candidates.to(device)).cpu()
    assert result.index.tolist() == kept
    assert torch.equal(result.bboxes, candidates.bboxes[kept])


def test_variance_voting_equals_softer_nms(device):
    candidates = clustered(150, classes=1)
    candidates.edge_stds = 0.5 + 3 * torch.rand(150, 4)
    boxes, remaining = (
        candidates.bboxes.tolist(),
        candidates.scores.argsort(descending=True).tolist(),
    )
    expected = []
    while remaining:  # every remaining box votes, not just the group
        ious = {i: iou(boxes[remaining[0]], boxes[i]) for i in remaining}
        nearness = torch.tensor([[math.exp(-((1 - o) ** 2) / 0.01)] for o in ious.values()])
        weights = nearness / candidates.edge_stds[remaining] ** 2
        expected.append((weights * candidates.bboxes[remaining]).sum(0) / weights.sum(0))
        remaining = [i for i in remaining if ious[i] <= 0.45]
    result = VarianceVoting()(candidates.to(device)).cpu()
    torch.testing.assert_close(result.bboxes, torch.stack(expected))


def test_variance_mnms_trusts_each_boxs_certain_edges():
    stds = torch.tensor([[1.0, 1, 1, 2], [1, 1, 1, 1]])
    pair = instances([[0, 0, 10, 10], [0, 0, 10, 20]], [0.8, 0.4], edge_stds=stds)
    assert VarianceMNMS()(pair).bboxes.tolist() == [[0, 0, 10, 15]]


def test_an_iou_at_the_threshold_does_not_suppress(device):
    pair = instances([[0, 0, 10, 10], [0, 0, 10, 5]], [0.9, 0.8]).to(device)
    assert torch.equal(MNMS(0.5)(pair).bboxes, pair.bboxes)


def test_a_group_of_zero_scores_stays_put():
    pair = instances([[0, 0, 10, 10], [0, 0, 10, 9]], [0, 0])
    assert MNMS()(pair).bboxes.tolist() == [[0, 0, 10, 10]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_dtypes(dtype):
    cast = EXAMPLE.new(
        bboxes=EXAMPLE.bboxes.to(dtype), scores=EXAMPLE.scores.to(dtype), labels=EXAMPLE.labels
    )
    expected = MNMS()(EXAMPLE).bboxes
    torch.testing.assert_close(MNMS()(cast).bboxes.float(), expected, atol=0, rtol=2**-8)


def test_the_input_is_left_alone():
    candidates = clustered(50)
    MNMS(offset=1)(candidates)
    assert torch.equal(candidates.bboxes, clustered(50).bboxes)


@pytest.mark.parametrize(
    ("suppress", "options"),
    [
        (NMS, dict(class_agnostic=True)),
        (NMS, dict(score_threshold=0.5, max_num=7, split_thr=100)),
        (NMS, dict(offset=1)),
        (SoftNMS, dict(min_score=0.05)),
        (SoftNMS, dict(method="gaussian", sigma=0.3)),
    ],
)
def test_options_mean_what_they_do_in_mmcv(suppress, options):
    candidates = clustered(300)
    candidates.bboxes = candidates.bboxes + 100
    cfg = dict(options, iou_threshold=0.6, type="nms" if suppress is NMS else "soft_nms")
    expected, kept = batched_nms(candidates.bboxes, candidates.scores, candidates.labels, cfg)
    result = suppress(0.6, **options)(candidates)
    assert result.index.tolist() == kept.tolist()
    torch.testing.assert_close(result.scores, expected[:, 4], atol=1e-4, rtol=0)


def test_work_in_python_does_not_grow_with_boxes_or_classes():
    def calls(candidates):
        events = []
        sys.setprofile(lambda _frame, event, _arg: events.append(event))
        MNMS()(candidates)
        sys.setprofile(None)
        return events.count("c_call")

    few, many = clustered(20, classes=2), clustered(500, classes=80)
    MNMS()(few)
    assert calls(many) < 1.5 * calls(few)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
def test_100000_candidates_fit_in_1_gb():
    script = """
import re, helpers, wlu_mmdet
candidates = helpers.clustered(100_000, classes=4, extent=3000.0)
assert 10_000 < len(wlu_mmdet.MNMS()(candidates)) < 50_000
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    peak_kb = int(run("-c", script, cwd=ROOT / "tests").split()[-1])
    assert peak_kb * 1024 < 1e9
