"""Fit a ``LearntCalibration`` to detections whose objects are known."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from ..boxes import outwards
from ..coverage import Coverage
from ..table import BoxTable, ImageSizes
from .ensemble import FOLDS, Ensemble, fit_ensemble
from .features import Features, features_of
from .learnt import LearntCalibration, groups_of, mapped, units_of, width_inputs

_QUANTILE = 0.95  # of the error on either side, which the units are fitted to
_RANKER_PRIOR, _WIDTH_PRIOR = 60.0, 200.0
_GROUP_PRIOR = 40  # a group of so many boxes gets half of its own offset
_KNOTS = 48


class Examples(NamedTuple):
    """Detections on images that the detector never saw, sorted by image and then best first."""

    detections: BoxTable
    sizes: ImageSizes
    hits: Tensor  # (N, 10) whether each is a true positive, at COCO's IoU thresholds
    counted: Tensor  # (N,) false for those on a crowd, which count neither way
    errors: Tensor  # (N, 4) the object's edges less the detection's, for a hit at IoU 0.5

    def folds(self) -> Tensor:
        """Deal the images that have a hit evenly, so that no fold has them all."""
        images = self.detections.images
        has_hit = torch.zeros(len(self.sizes.scales), dtype=torch.long)
        has_hit[images[self.hits[:, 0]]] = 1
        return has_hit.argsort(stable=True).argsort()[images] % FOLDS


class Ranking(NamedTuple):
    """The first half of a fit. ``qualities`` and ``probabilities`` are held-out predictions."""

    examples: Examples
    features: Features
    ranker: Ensemble
    qualities: Tensor
    probabilities: Tensor


def fit_ranker(examples: Examples) -> Ranking:
    """Learn the share of IoU thresholds at which a detection is a hit, and a hit at 0.5."""
    detections = examples.detections
    chunks = [features_of(part, examples.sizes) for part in detections.by_images(64)]
    features = Features(*map(torch.cat, zip(*chunks, strict=True)))
    hits, start = examples.hits.float(), features.boxes[:, :1]
    targets = torch.stack([hits.mean(dim=1), hits[:, 0]], dim=1)

    def losses(changes: Tensor, rows: Tensor) -> Tensor:
        logits, wanted = changes + start[rows], targets[rows].expand_as(changes)
        each = binary_cross_entropy_with_logits(logits, wanted, reduction="none")
        return each.sum(dim=2) * examples.counted[rows]

    inputs = (features.boxes, detections.labels, examples.folds())
    ranker, changes = fit_ensemble(*inputs, losses, outputs=2, prior=_RANKER_PRIOR)
    return Ranking(examples, features, ranker, *(changes + start).sigmoid().unbind(1))


def score_map(qualities: Tensor, scores: Tensor) -> Tensor:
    """Return knots that give the k-th best quality the k-th best of ``scores``.

    So about as many boxes pass any threshold as before.
    """
    count = min(len(qualities), len(scores))
    ranks = np.unique(np.geomspace(1, count, _KNOTS).astype(int))[::-1] - 1
    knots = [each.sort(descending=True).values[ranks.copy()] for each in (qualities, scores)]
    ends = torch.zeros(2, 1), torch.ones(2, 1)
    points = torch.cat([ends[0], torch.stack(knots), ends[1]], dim=1)
    # Tied knots would tie the scores between them, and lose their order.
    return torch.lerp(points, torch.linspace(0, 1, points.size(1)).expand_as(points), 1e-4)


def fit_calibration(
    ranking: Ranking, coverage: Coverage, knots: Tensor | None = None
) -> tuple[LearntCalibration, float]:
    """Fit the intervals. With ``knots`` from ``score_map``, the calibration also sets the scores.

    Returns:
        It, and the standard deviation of the coverage that other images like these would give it.
    """
    examples, matched = ranking.examples, ranking.examples.hits[:, 0]
    detections = examples.detections
    if knots is not None:
        detections = detections.replace(scores=mapped(ranking.qualities, knots))
    detections, folds = detections[matched], examples.folds()[matched]
    features = Features(*(each[matched] for each in ranking.features))
    growth = outwards(examples.errors[matched])
    growth = torch.cat([growth, growth[:, :2] + growth[:, 2:]], dim=1)  # (n, 6)

    widths, logs = _fit_widths(features, detections.labels, folds, growth)
    signed = torch.stack([-growth, growth], dim=2)
    errors = (signed / units_of(logs.view(-1, 6, 2), features.sizes)).amax(dim=2)
    errors, groups = errors.clamp(min=1e-4).log(), groups_of(detections, examples.sizes)
    count = int(groups.max()) + 2  # the last is for a class that is not here
    offsets = _group_offsets(errors, groups, count, coverage.level)
    held_out = errors.clone()
    for fold in folds.unique():
        others = _group_offsets(errors[folds != fold], groups[folds != fold], count, coverage.level)
        held_out[folds == fold] -= others[groups[folds == fold]].sum(dim=1)

    worst = [part.amax(dim=1, keepdim=True) for part in held_out.split([4, 2], dim=1)]
    errors = torch.cat([held_out, *worst], dim=1).exp()
    images = detections.images.unique(return_inverse=True)[1]
    knots = torch.zeros(2, 0) if knots is None else knots
    calibration = LearntCalibration(
        ranking.ranker, widths, knots, offsets, errors.sort(dim=0).values, images.max() + 1
    )
    inside = errors[:, :4] <= calibration.factors(coverage)[:4]
    shares = inside.all(dim=1).float() if coverage.joint else inside.float().mean(dim=1)
    # Boxes of one image are not independent, so their deviations add up before they are squared.
    deviations = torch.zeros(len(images)).index_add_(0, images, shares - shares.mean())
    return calibration, float(deviations.norm() / len(images))


def _fit_widths(
    features: Features, labels: Tensor, folds: Tensor, growth: Tensor
) -> tuple[Ensemble, Tensor]:
    """Minimise the pinball loss of each side, relative to the object's size."""
    relative = (growth / features.sizes).flatten()
    signed = torch.stack([-relative, relative], dim=1)
    true_sizes = (1 + growth[:, [4, 5] * 3] / features.sizes).clamp(min=0.5).flatten()
    weights = 1 / true_sizes / (0.1 * relative.abs().mean() + 1e-6)

    def losses(logs: Tensor, rows: Tensor) -> Tensor:
        over = signed[rows] - units_of(logs, torch.ones(1))
        return torch.maximum(_QUANTILE * over, (_QUANTILE - 1) * over).mean(dim=2) * weights[rows]

    inputs = (*width_inputs(features, labels), folds.repeat_interleave(6))
    return fit_ensemble(*inputs, losses, outputs=2, prior=_WIDTH_PRIOR)


def _group_offsets(errors: Tensor, groups: Tensor, count: int, level: float) -> Tensor:
    """Move each group's quantile of the (n, 6) log errors towards that of all. Small ones less."""
    offsets = torch.zeros(count, errors.size(1))
    for family in groups.T.repeat(2, 1) if len(errors) else ():  # twice, as the families overlap
        pooled = (errors - offsets[groups].sum(dim=1)).quantile(level, dim=0)
        for group in family.unique():
            own = groups[family == group]
            rest = errors[family == group] - offsets[own].sum(dim=1) + offsets[group]
            share = len(own) / (len(own) + _GROUP_PRIOR)
            offsets[group] = share * (rest.quantile(level, dim=0) - pooled)
    return offsets
