"""The learnt calibration, on simulated detections whose true distribution is known."""

import numpy as np
import pytest
import torch
from helpers import clustered, iou

from wlu_mmdet.apis.fitting.steps import fit_upgrade
from wlu_mmdet.core.calibration import LearntCalibration, ensemble
from wlu_mmdet.core.calibration.features import features_of
from wlu_mmdet.core.calibration.fit import fit_calibration, fit_ranker, score_map
from wlu_mmdet.core.calibration.learnt import mapped
from wlu_mmdet.core.coverage import Coverage
from wlu_mmdet.core.matching import match
from wlu_mmdet.engine.running import Outputs
from wlu_mmdet.postprocess import BoxTable, ImageSizes

CFG = dict(nms=dict(type="nms"), intervals={})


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
    outputs = Outputs(
        BoxTable(images, boxes, scores, labels),
        ImageSizes(torch.ones(count, 4), torch.full((count, 4), 600.0), torch.zeros(count, 4)),
        {name: values.numpy()[real] for name, values in objects.items()},
    )
    return outputs, dict(zip(scores.tolist(), chances.tolist(), strict=True))


def calibrated(outputs):
    return fit_calibration(fit_ranker(outputs.examples(CFG)), Coverage())


def inside(outputs, calibration):
    detections, objects = match(outputs.detect(CFG, calibration), outputs.objects, [0.5]).pairs()
    truth = np.hstack([objects["bboxes"], objects["bboxes"][:, 2:] - objects["bboxes"][:, :2]])
    low, high = np.hstack([detections["edge_intervals"], detections["size_intervals"]]).T
    return ((low <= truth.T) & (high >= truth.T)).T, detections


@pytest.fixture(scope="module")
def calibration():
    return calibrated(scenes(500, 0)[0])[0]


def test_each_edge_and_size_is_covered_in_each_class(calibration):
    held, detections = inside(scenes(1500, 1)[0], calibration)
    for label in (0, 1):
        assert held[detections["labels"] == label].mean(axis=0) == pytest.approx(
            [0.9] * 6, abs=0.03
        )
    edges, sizes = (
        np.diff(detections[name])[..., 0] for name in ("edge_intervals", "size_intervals")
    )
    assert sizes[:, 1].mean() / (edges[:, 1] + edges[:, 3]).mean() == pytest.approx(0.707, abs=0.07)


def test_probabilities_are_the_true_chances(calibration):
    outputs, chances = scenes(300, 2)
    detections = outputs.table(CFG, calibration)
    expected = torch.tensor([chances[score] for score in detections.scores.tolist()])
    assert (detections.probabilities - expected).abs().mean() < 0.03
    assert (detections.scores - expected).abs().mean() > 0.2


def test_a_learnt_score_ranks_better_and_keeps_the_meaning_of_thresholds():
    (fitting, _), (unseen, _) = scenes(300, 3), scenes(500, 4)
    fitted = fit_upgrade(fitting, CFG, fitting.table(CFG))
    before, after = unseen.table(CFG), unseen.table(fitted.test_cfg, fitted.calibration)
    gain = unseen.mean_ap(fitted.test_cfg, fitted.calibration) - unseen.mean_ap(CFG)
    assert gain > 0.05
    for threshold in (0.3, 0.5):
        passing = [int((each.scores > threshold).sum()) for each in (before, after)]
        assert passing[1] == pytest.approx(passing[0], rel=0.06)
    assert torch.equal(after.best_first(after.indices()), after.indices())


def test_with_few_images_the_learnt_score_is_left_out():
    outputs, _ = scenes(30, 5)
    fitted = fit_upgrade(outputs, CFG, outputs.table(CFG))
    assert "Learnt score: left out. It needs 50 images" in fitted.notes[-1]
    assert torch.equal(outputs.table(CFG, fitted.calibration).scores, outputs.table(CFG).scores)


def test_few_images_whose_boxes_err_together_still_reach_the_level(monkeypatch):
    monkeypatch.setattr(ensemble, "_STEPS", 40)
    unseen, _ = scenes(400, 99, image_effect=0.6)
    fits = [calibrated(scenes(20, seed, image_effect=0.6)[0]) for seed in range(12)]
    coverages = np.array([inside(unseen, each)[0][:, :4].mean() for each, _ in fits])
    assert 0.9 < coverages.mean() < 0.96
    assert 0.4 < np.mean([spread for _, spread in fits]) / coverages.std() < 2.5


def test_the_score_map_keeps_the_order_of_tied_scores():
    qualities = torch.rand(500).sort().values
    scores = mapped(qualities, score_map(qualities, torch.tensor([0.5] * 400 + [0.9] * 50)))
    assert (scores.diff() >= 0).all()
    assert len(scores.unique()) > 100
    assert (scores > 0.7).sum() == pytest.approx(50, abs=5)


def test_a_stored_calibration_gives_the_same(calibration):
    outputs, again = scenes(3, 6)[0], LearntCalibration.from_tensors(calibration.tensors())
    torch.testing.assert_close(*(outputs.table(CFG, c).columns() for c in (calibration, again)))


def test_the_overlap_with_a_better_box_against_a_loop():
    batch = [clustered(count, seed=count) for count in (40, 0, 1, 25)]
    table = BoxTable.from_instances(batch)
    table = table[table.best_first(table.indices())]
    sizes = ImageSizes(torch.ones(4, 4), torch.full((4, 4), 300.0), torch.zeros(4, 4))
    rows = list(
        zip(table.images.tolist(), table.labels.tolist(), table.bboxes.tolist(), strict=True)
    )
    expected = [
        max([iou(row[2], other[2]) for other in rows[:i] if other[:2] == row[:2]], default=0)
        for i, row in enumerate(rows)
    ]
    features = features_of(table, sizes).boxes
    assert features[:, -15].tolist() == pytest.approx(expected, abs=1e-5)
    alone = features_of(table[table.images == 3], sizes).boxes
    torch.testing.assert_close(alone, features[table.images == 3])
