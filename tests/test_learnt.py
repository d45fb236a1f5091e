"""The learnt calibration, on simulated detections whose true distribution is known."""

import numpy as np
import pytest
import torch
from helpers import clustered, iou, table

from wlu_mmdet.core.calibration import ensemble
from wlu_mmdet.core.calibration.calibrator import Calibrator
from wlu_mmdet.core.calibration.examples import Examples
from wlu_mmdet.core.calibration.features import features_of
from wlu_mmdet.core.calibration.learnt import interpolate
from wlu_mmdet.core.calibration.ranking import fit_ranker
from wlu_mmdet.core.calibration.selection import StepSelector
from wlu_mmdet.core.labelled import LabelledBoxes
from wlu_mmdet.postprocess import BoxTable, ImageSizes
from wlu_mmdet.postprocess.instances import from_instances

pytestmark = pytest.mark.slow


def scenes(count, seed, image_effect=0.0):
    """Nine boxes an image. Small ones are seldom real, and class 1's left edge is the vaguest."""
    torch.manual_seed(seed)
    images, labels = torch.arange(count).repeat_interleave(9), torch.randint(2, (9 * count,))
    centres = (100 + 200 * torch.cartesian_prod(*[torch.arange(3)] * 2)).repeat(count, 1)
    sizes, scores = 12 * 10 ** torch.rand(9 * count, 1), torch.rand(9 * count)
    boxes = torch.cat([centres - sizes / 2, centres + sizes / 2], dim=1)
    stds = 0.02 * sizes * (image_effect * torch.randn(count, 1)).exp()[images].repeat(1, 4)
    stds[labels == 1, 0] *= 3
    chances = (scores.logit() / 2 + 2 * (sizes[:, 0] / 30).log()).sigmoid()
    real = (torch.rand(9 * count) < chances).numpy()
    objects = dict(images=images, bboxes=(boxes + stds * torch.randn(9 * count, 4)).double())
    objects |= dict(labels=labels, crowd=labels < 0, areas=sizes[:, 0] ** 2)
    outputs = LabelledBoxes(
        BoxTable(images, boxes, scores, labels).sorted(),
        ImageSizes(torch.ones(count, 4), torch.full((count, 4), 600.0), torch.zeros(count, 4)),
        table(**objects).numpy()[real],
    )
    return outputs, dict(zip(scores.tolist(), chances.tolist(), strict=True))


def annotated(outputs, calibrator):
    return outputs.with_boxes(calibrator.annotate_all(outputs.boxes, outputs.sizes))


def inside(outputs, calibrator):
    detections, objects = annotated(outputs, calibrator).match([0.5]).pairs()
    truth = np.hstack([objects.bboxes, objects.bboxes[:, 2:] - objects.bboxes[:, :2]])
    low, high = np.hstack([detections.edge_intervals, detections.size_intervals]).T
    return ((low <= truth.T) & (high >= truth.T)).T, detections


@pytest.fixture(scope="module")
def calibration():
    return Calibrator().fit_labelled(scenes(500, 0)[0])


def test_each_edge_and_size_is_covered_in_each_class(calibration):
    held, detections = inside(scenes(1500, 1)[0], calibration)
    for label in (0, 1):
        assert held[detections.labels == label].mean(axis=0) == pytest.approx([0.9] * 6, abs=0.03)
    edges, sizes = (
        np.diff(getattr(detections, name))[..., 0] for name in ("edge_intervals", "size_intervals")
    )
    assert sizes[:, 1].mean() / (edges[:, 1] + edges[:, 3]).mean() == pytest.approx(0.707, abs=0.07)


def test_probabilities_are_the_true_chances(calibration):
    outputs, chances = scenes(300, 2)
    detections = annotated(outputs, calibration).boxes
    expected = torch.tensor([chances[score] for score in detections.scores.tolist()])
    assert (detections.probabilities - expected).abs().mean() < 0.03
    assert (detections.scores - expected).abs().mean() > 0.2


def test_a_learnt_score_ranks_better_and_keeps_the_meaning_of_thresholds():
    (fitting, _), (unseen, _) = scenes(300, 3), scenes(500, 4)
    upgraded = annotated(unseen, Calibrator(upgrade=True).fit_labelled(fitting))
    before, after = unseen.boxes, upgraded.boxes
    gain = upgraded.mean_ap() - unseen.mean_ap()
    assert gain > 0.05
    for threshold in (0.3, 0.5):
        passing = [int((each.scores > threshold).sum()) for each in (before, after)]
        assert passing[1] == pytest.approx(passing[0], rel=0.06)
    assert torch.equal(after.best_first(after.indices()), after.indices())


def test_the_later_option_wins_a_tie():
    outputs, _ = scenes(100, 3)
    options = {"strict": outputs, "loose": outputs}
    assert StepSelector(outputs).choose_learnt_steps(options, outputs.boxes.scores)[0] == "loose"


def test_with_few_images_the_learnt_score_is_left_out():
    outputs, _ = scenes(30, 5)
    calibrator = Calibrator(upgrade=True).fit_labelled(outputs)
    assert "learnt score: left out. They need 50 images" in calibrator.notes[1]
    assert torch.equal(annotated(outputs, calibrator).boxes.scores, outputs.boxes.scores)


def test_few_images_whose_boxes_err_together_still_reach_the_level(monkeypatch):
    monkeypatch.setattr(ensemble, "_STEPS", 40)
    unseen, _ = scenes(400, 99, image_effect=0.6)
    fits = [Calibrator().fit_labelled(scenes(20, s, image_effect=0.6)[0]) for s in range(12)]
    coverages = np.array([inside(unseen, each)[0][:, :4].mean() for each in fits])
    low, high = np.transpose([each.coverage_range for each in fits])
    assert 0.9 < coverages.mean() < 0.96
    assert ((low < coverages) & (coverages < high)).sum() >= 11
    assert (high - low).mean() < 0.25


def test_the_score_map_keeps_the_order_of_tied_scores():
    ranking = fit_ranker(Examples.of(scenes(50, 7)[0]))
    knots = ranking.with_learnt_score(torch.tensor([0.5] * 400 + [0.9] * 50)).score_map
    scores = interpolate(ranking.logits[:, 0].sigmoid().sort().values, knots)
    assert (scores.diff() >= 0).all()
    assert len(scores.unique()) > 100
    assert (scores > 0.7).sum() == pytest.approx(50, abs=5)


def test_edges_that_are_off_are_corrected_and_the_intervals_lie_around_the_result():
    def too_wide(outputs):  # by a tenth on the right, for class 1 alone
        boxes = outputs.boxes.bboxes.clone()
        boxes[:, 2] += 0.1 * (boxes[:, 2] - boxes[:, 0]) * outputs.boxes.labels
        return outputs.with_boxes(outputs.boxes.replace(bboxes=boxes))

    calibrator, unseen = Calibrator(upgrade=True), too_wide(scenes(500, 9)[0])
    calibrator.fit_labelled(too_wide(scenes(200, 8)[0]))
    detections, objects = annotated(unseen, calibrator).match([0.5]).pairs()
    widths = objects.bboxes[:, 2] - objects.bboxes[:, 0]
    errors = (detections.bboxes - objects.bboxes)[:, 2] / widths
    assert [errors[objects.labels == k].mean() for k in (0, 1)] == pytest.approx([0, 0], abs=0.01)
    assert inside(unseen, calibrator)[0].mean(axis=0) == pytest.approx([0.9] * 6, abs=0.035)


def test_edges_that_are_right_stay():
    outputs, _ = scenes(200, 8)
    assert Calibrator(upgrade=True).fit_labelled(outputs).model.shifter is None


def test_a_stored_calibration_gives_the_same(calibration):
    outputs, again = scenes(3, 6)[0], Calibrator.from_state_dict(calibration.state_dict())
    torch.testing.assert_close(
        *(annotated(outputs, c).boxes.columns() for c in (calibration, again))
    )


def test_the_overlap_with_a_better_box_against_a_loop():
    batch = [clustered(count, seed=count) for count in (40, 0, 1, 25)]
    boxes = from_instances(batch)
    boxes = boxes[boxes.best_first(boxes.indices())]
    sizes = ImageSizes(torch.ones(4, 4), torch.full((4, 4), 300.0), torch.zeros(4, 4))
    rows = list(
        zip(boxes.images.tolist(), boxes.labels.tolist(), boxes.bboxes.tolist(), strict=True)
    )
    expected = [
        max([iou(row[2], other[2]) for other in rows[:i] if other[:2] == row[:2]], default=0)
        for i, row in enumerate(rows)
    ]
    features = features_of(boxes, sizes).boxes
    assert features[:, -15].tolist() == pytest.approx(expected, abs=1e-5)
    alone = features_of(boxes[boxes.images == 3], sizes).boxes
    torch.testing.assert_close(alone, features[boxes.images == 3])
