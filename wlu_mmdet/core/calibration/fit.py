"""Fit a ``LearntCalibration``: first the probabilities and the score, then the intervals.

Both stages use cross-validation over images, so that every box has a held-out prediction.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from ..boxes import outwards
from ..coverage import Coverage
from ..labelled import LabelledBoxes
from ..table import BoxTable, ImageSizes
from .ensemble import FOLDS, Ensemble, fit_ensemble
from .features import Features, features_of
from .learnt import LearntCalibration, groups_of, interpolate, scales_of, width_inputs

# Each scale is fitted to one side of a 90% interval. The conformal quantile gives any other level.
_QUANTILE = 0.95
_RANKER_PRIOR, _WIDTH_PRIOR = 60.0, 200.0  # weight decay, in boxes' worth of evidence
_GROUP_PRIOR = 40  # a size band, score band or class of n boxes gets n / (n + 40) of its own offset
_KNOTS = 48


class Examples(NamedTuple):
    """N detections, sorted by image and then by descending score, with their training targets."""

    detections: BoxTable
    sizes: ImageSizes
    hits: Tensor  # (N, 10) whether each is a true positive, at COCO's IoU thresholds
    counted: Tensor  # (N,) false for a detection on a crowd, which is neither true nor false
    residuals: Tensor  # (N, 4) ground-truth edges minus detected edges, for true positives

    @classmethod
    def of(cls, labelled: LabelledBoxes) -> "Examples":
        """Match detections to their ground truth, and return them with the targets."""
        matches, count = labelled.match(), len(labelled.boxes.scores)
        hits, counted = np.zeros((count, len(matches.matched)), bool), np.zeros(count, bool)
        hits[matches.detections.rows] = matches.matched.T >= 0
        counted[matches.detections.rows] = ~matches.ignored[0]
        true, objects = matches.pairs()
        residuals = np.zeros((count, 4), np.float32)
        residuals[true.rows] = objects.bboxes.clip(0, true.limits) - true.bboxes
        targets = map(torch.from_numpy, (hits, counted, residuals))
        return cls(labelled.boxes, labelled.sizes, *targets)

    def folds(self) -> Tensor:
        """Return each detection's fold. Images are stratified by having a true positive."""
        images = self.detections.images
        has_hit = torch.zeros(len(self.sizes.scales), dtype=torch.long)
        has_hit[images[self.hits[:, 0]]] = 1
        return has_hit.argsort(stable=True).argsort()[images] % FOLDS


class Ranking(NamedTuple):
    """The first stage of a fit."""

    examples: Examples
    features: Features
    ranker: Ensemble
    qualities: Tensor  # (N,) held-out predictions of the share of IoU thresholds that a box passes
    score_map: Tensor = torch.zeros(2, 0)  # from quality to score; empty to keep the old scores

    def with_learnt_score(self, old_scores: Tensor) -> "Ranking":
        """Return a ranking whose k-th best quality maps to the k-th best of ``old_scores``.

        So about as many boxes pass any score threshold as before.
        """
        count = min(len(self.qualities), len(old_scores))
        ranks = np.unique(np.geomspace(1, count, _KNOTS).astype(int))[::-1].copy() - 1
        best = [each.sort(descending=True).values[ranks] for each in (self.qualities, old_scores)]
        knots = torch.cat([torch.zeros(2, 1), torch.stack(best), torch.ones(2, 1)], dim=1)
        # Equal knots would give equal scores to all boxes between them, and lose their order.
        ramp = torch.linspace(0, 1, knots.size(1)).expand_as(knots)
        return self._replace(score_map=torch.lerp(knots, ramp, 1e-4))

    def detections(self) -> BoxTable:
        """Return the detections, with their held-out learnt scores if there is a score map."""
        if not self.score_map.numel():
            return self.examples.detections
        return self.examples.detections.replace(scores=interpolate(self.qualities, self.score_map))


def fit_ranker(examples: Examples) -> Ranking:
    """Learn each detection's quality, and its probability of being a true positive at IoU 0.5."""
    detections = examples.detections
    if not examples.hits.any():
        raise ValueError("No detection matches an object. Do the labels fit this detector?")
    chunks = [features_of(part, examples.sizes) for part in detections.chunks()]
    features = Features(*map(torch.cat, zip(*chunks, strict=True)))
    hits, score_logits = examples.hits.float(), features.boxes[:, :1]
    targets = torch.stack([hits.mean(dim=1), hits[:, 0]], dim=1)

    # The network adds `changes` to the score's logit, so without evidence the score stays.
    def losses(changes: Tensor, rows: Tensor) -> Tensor:
        logits, expected = changes + score_logits[rows], targets[rows].expand_as(changes)
        each = binary_cross_entropy_with_logits(logits, expected, reduction="none")
        return each.sum(dim=2) * examples.counted[rows]

    inputs = (features.boxes, detections.labels, examples.folds())
    ranker, changes = fit_ensemble(*inputs, losses, outputs=2, prior=_RANKER_PRIOR)
    return Ranking(examples, features, ranker, (changes + score_logits)[:, 0].sigmoid())


def fit_intervals(ranking: Ranking, coverage: Coverage) -> tuple[LearntCalibration, float]:
    """Fit the scales of the intervals to the true positives, and keep their held-out residuals.

    Returns:
        The calibration, and the standard error of its coverage on similar images.
    """
    examples, is_true = ranking.examples, ranking.examples.hits[:, 0]
    coverage.rank(int(is_true.sum()))  # raises if they are too few
    detections, folds = ranking.detections()[is_true], examples.folds()[is_true]
    features = Features(*(each[is_true] for each in ranking.features))
    growth = outwards(examples.residuals[is_true])  # positive where the object is larger
    growth = torch.cat([growth, growth[:, :2] + growth[:, 2:]], dim=1)  # (n, 6) with the sizes

    widths, outputs = _fit_scales(features, detections.labels, folds, growth)
    # An error is a residual over the predicted scale on its side, inward or outward.
    signed = torch.stack([-growth, growth], dim=2)
    errors = (signed / scales_of(outputs.view(-1, 6, 2), features.sizes)).amax(dim=2)
    log_errors, groups = errors.clamp(min=1e-4).log(), groups_of(detections, examples.sizes)
    count = int(groups.max()) + 2  # the last row serves classes that have no true positive here
    offsets = _group_offsets(log_errors, groups, count, coverage.level)
    held_out = log_errors.clone()
    for fold in folds.unique():
        rest = folds != fold
        of_rest = _group_offsets(log_errors[rest], groups[rest], count, coverage.level)
        held_out[~rest] -= of_rest[groups[~rest]].sum(dim=1)

    worst = [part.amax(dim=1, keepdim=True) for part in held_out.split([4, 2], dim=1)]
    errors = torch.cat([held_out, *worst], dim=1).exp()
    images = detections.images.unique(return_inverse=True)[1]
    ordered = errors.sort(dim=0).values
    calibration = LearntCalibration(
        ranking.ranker, widths, ranking.score_map, offsets, ordered, images.max() + 1
    )
    inside = errors[:, :4] <= calibration.quantiles(coverage)[:4]
    shares = inside.all(dim=1).float() if coverage.joint else inside.float().mean(dim=1)
    # Boxes of one image are not independent, so their deviations add up before they are squared.
    deviations = torch.zeros(len(images)).index_add_(0, images, shares - shares.mean())
    standard_error = float(deviations.norm() / len(shares))
    # With few boxes that can be 0, but it is never less than for independent edges.
    trials = len(shares) * (1 if coverage.joint else 4)
    return calibration, max(standard_error, (coverage.level * (1 - coverage.level) / trials) ** 0.5)


def _fit_scales(
    features: Features, labels: Tensor, folds: Tensor, growth: Tensor
) -> tuple[Ensemble, Tensor]:
    """Fit both scales by quantile regression. Return the network and its held-out outputs."""
    relative = (growth / features.sizes).flatten()
    signed = torch.stack([-relative, relative], dim=1)
    # Columns 4 and 5 are the width and the height. Each loss is divided by the object's true size,
    # and by the typical residual, so that the prior is equally strong for every detector.
    true_sizes = (1 + growth[:, [4, 5] * 3] / features.sizes).clamp(min=0.5).flatten()
    weights = 1 / true_sizes / (0.1 * relative.abs().mean() + 1e-6)

    def losses(logs: Tensor, rows: Tensor) -> Tensor:
        over = signed[rows] - scales_of(logs, torch.ones(1))
        return torch.maximum(_QUANTILE * over, (_QUANTILE - 1) * over).mean(dim=2) * weights[rows]

    inputs = (*width_inputs(features, labels), folds.repeat_interleave(6))
    return fit_ensemble(*inputs, losses, outputs=2, prior=_WIDTH_PRIOR)


def _group_offsets(errors: Tensor, groups: Tensor, count: int, level: float) -> Tensor:
    """Return (count, 6) offsets that move each group's quantile towards the quantile of all."""
    offsets = torch.zeros(count, errors.size(1))
    # The size bands, the score bands and the classes are fitted in turn; twice, as they overlap.
    for family in groups.T.repeat(2, 1) if len(errors) else ():
        pooled = (errors - offsets[groups].sum(dim=1)).quantile(level, dim=0)
        for group in family.unique():
            own = groups[family == group]
            rest = errors[family == group] - offsets[own].sum(dim=1) + offsets[group]
            share = len(own) / (len(own) + _GROUP_PRIOR)
            offsets[group] = share * (rest.quantile(level, dim=0) - pooled)
    return offsets
