"""The conformal fit and its measurement, on simulated detections with known noise."""

import numpy as np
import pytest
import torch
from helpers import plain_plan, table

from wlu_mmdet.core.calibration.calibrator import Calibrator
from wlu_mmdet.core.coverage import Coverage
from wlu_mmdet.core.labelled import LabelledBoxes
from wlu_mmdet.core.matching import match
from wlu_mmdet.core.quality import interval_quality
from wlu_mmdet.postprocess import BoxTable, ImageSizes


def detect(candidates, calibrator=None):
    return plain_plan(calibrator, nms=dict(type="MNMS")).finish(candidates)


def methods(detections, calibrator):
    return interval_quality(detections.match([0.5]), calibrator.describe())["methods"]


def simulated(count, seed, zoom=1.0):
    """One object an image. The predicted stds have the right order but the wrong scale."""
    torch.manual_seed(seed)
    sizes = 20 * 10 ** torch.rand(count, 2)
    truth = torch.cat([500 - sizes / 2, 500 + sizes / 2], dim=1)
    stds = sizes.repeat(1, 2) * 0.005 * 10 ** torch.rand(count, 4)
    labels = torch.zeros(count, dtype=torch.long)
    candidates = BoxTable(
        images=torch.arange(count),
        bboxes=truth + stds * torch.randn(count, 4),
        scores=torch.rand(count),
        labels=labels,
        edge_stds=3 * stds**0.7,
    )
    objects = table(
        images=np.arange(count),
        bboxes=truth.double().numpy() * zoom,
        labels=labels.numpy(),
        crowd=np.zeros(count, bool),
        areas=np.ones(count),
    )
    frames = ImageSizes(
        torch.full((count, 4), 1 / zoom), torch.full((count, 4), 1000 * zoom), torch.zeros(count, 4)
    )
    return LabelledBoxes(candidates, frames, objects)


@pytest.fixture(scope="module")
def calibration():
    return Calibrator().fit_labelled(detect(simulated(4000, 0)))


@pytest.mark.parametrize("joint", [False, True])
@pytest.mark.parametrize("level", [0.5, 0.9, 0.97])
def test_one_fit_covers_at_any_level(level, joint, calibration):
    calibrator = calibration.with_coverage(level=level, joint=joint)
    unseen = detect(simulated(4000, 2), calibrator)
    low, high = unseen.boxes.edge_intervals.numpy().transpose(2, 0, 1)
    inside = (low <= unseen.objects.bboxes) & (unseen.objects.bboxes <= high)
    coverage = (inside.all(axis=1) if joint else inside).mean()
    assert coverage == pytest.approx(level, abs=0.06 * (level * (1 - level)) ** 0.5)
    reported = methods(unseen, calibrator)["ours"]
    assert reported["coverage"]["all"] == pytest.approx(coverage, abs=1e-3)
    assert all(abs(asked - got) < 0.03 for asked, got in reported["reliability"])


def test_informative_stds_beat_both_baselines_in_every_group(calibration):
    measured = methods(detect(simulated(4000, 2), calibration), calibration)
    ours, constant, proportional = (measured[n] for n in ("ours", "constant", "proportional"))
    assert (
        ours["interval_score"] < 0.8 * proportional["interval_score"] < constant["interval_score"]
    )
    assert min(ours["coverage"].values()) > 0.87
    assert constant["coverage"]["large"] < 0.85
    assert constant["coverage"]["all"] == pytest.approx(0.9, abs=0.01)


def test_intervals_scale_with_the_original_image(calibration):
    small, large = (detect(simulated(50, 3, zoom), calibration).boxes for zoom in (1.0, 4.0))
    np.testing.assert_allclose(large.edge_intervals, 4 * small.edge_intervals, rtol=1e-4)


@pytest.mark.parametrize(("level", "needed"), [(0.5, 1), (0.9, 9), (0.95, 19), (0.99, 99)])
def test_too_few_boxes_says_how_many_are_needed(level, needed):
    assert Coverage(level).rank(needed) == needed - 1
    with pytest.raises(ValueError, match=f"need {needed} detections .* give {needed - 1}"):
        Coverage(level).rank(needed - 1)


def test_the_interval_score_by_hand():
    box, one = np.array([[10.0, 10, 30, 50]]), np.zeros(1, int)
    found = table(images=one, labels=one, scores=np.ones(1), bboxes=box, limits=np.full((1, 4), 99))
    found.edge_intervals = box[..., None] + [-1, 1]
    objects = table(
        images=one, labels=one, crowd=one > 0, areas=one + 1, bboxes=np.add(box, [0, 0, 0, 10])
    )
    promise = dict(level=0.9, joint=False, relative_widths=[(0.9, [1] * 4)])
    (ours,) = interval_quality(match(found, objects, [0.5]), promise)["methods"].values()
    assert (ours["coverage"]["all"], ours["width"]) == (0.75, 2)
    assert ours["interval_score"] == pytest.approx(
        (2 / 20 + 2 / 50 + 2 / 20 + (2 + 20 * 9) / 50) / 4
    )
