"""Fit the scales of the intervals, and find the coverage to expect on new scenes."""

from typing import Any

import numpy as np
import torch
from scipy.special import expit, logit, ndtri
from torch import Tensor

from ..bootstrap import inflation, ratio_error
from ..boxes import outwards
from ..coverage import Coverage
from .ensemble import Ensemble, fit_ensemble
from .examples import Examples
from .features import Features
from .learnt import groups_of, measure_inputs, scales_of

# Each scale is fitted to one side of a 90% interval. The conformal quantile gives any other level.
_QUANTILE = 0.95
_WIDTH_PRIOR = 200.0  # weight decay, in boxes' worth of evidence
_GROUP_PRIOR = 40  # a size band, score band or class of n boxes gets n / (n + 40) of its own offset
_MIN_SCENES = 3  # so that each held-out scene is predicted from two others
# The widening counts this many more samples than there are. By their number alone, nine or fewer
# would make a 90% interval as wide as the largest residual.
EXTRA_SAMPLES = 20


def fit_intervals(
    examples: Examples, coverage: Coverage
) -> tuple[dict[str, Any], tuple[float, float] | None]:
    """Fit the scales of the intervals to the true positives, and keep their held-out residuals.

    Returns:
        Those fields of a ``LearntCalibration``; and a 95% range for the coverage on as many new
        scenes, or None if the scenes are too few to tell.
    """
    is_true, scenes = examples.hits[:, 0], examples.scenes
    coverage.rank(int(is_true.sum()))  # raises if they are too few
    if (scene_count := np.count_nonzero(sizes := examples.scene_sizes())) < _MIN_SCENES:
        raise ValueError(
            f"{scenes} Intervals need true positives in {_MIN_SCENES} scenes, but {scene_count} "
            "have any. Label more videos or cameras, or say what a scene is with --scenes PATTERN."
        )
    detections, folds = examples.detections[is_true], examples.folds()[is_true]
    features = Features(*(each[is_true] for each in examples.features))
    growth = outwards(examples.residuals[is_true])  # positive where the object is larger
    growth = torch.cat([growth, growth[:, :2] + growth[:, 2:]], dim=1)  # (n, 6) with the sizes

    widths, outputs = _fit_scales(
        features, detections.labels, folds, growth, examples.scenes.repeats()
    )
    # An error is a residual over the predicted scale on its side, inward or outward.
    signed = torch.stack([-growth, growth], dim=2)
    errors = (signed / scales_of(outputs.view(-1, 6, 2), features.sizes)).amax(dim=2)
    log_errors = errors.clamp(min=1e-4).log()
    groups = groups_of(detections, examples.labelled.sizes)
    count = int(groups.max()) + 2  # the last row serves classes that have no true positive here
    options = (count, coverage.level, _GROUP_PRIOR * examples.scenes.repeats())
    offsets, held_out = _group_offsets(log_errors, groups, *options), log_errors.clone()
    for fold in folds.unique():
        rest = folds != fold
        of_rest = _group_offsets(log_errors[rest], groups[rest], *options)
        held_out[~rest] -= of_rest[groups[~rest]].sum(dim=1)

    worst = [part.amax(dim=1, keepdim=True) for part in held_out.split([4, 2], dim=1)]
    errors = torch.cat([held_out, *worst], dim=1).exp()
    images = len(detections.images.unique()) / scenes.repeats()
    ordered, samples = errors.sort(dim=0).values, min(round(images) + EXTRA_SAMPLES, len(errors))
    fields = dict(widths=widths, offsets=offsets, errors=ordered, images=torch.tensor(samples))
    columns, rank = [6] if coverage.joint else [0, 1, 2, 3], coverage.rank(len(errors), samples)
    inside = (errors[:, columns] <= ordered[rank, columns]).double().mean(dim=1)
    covered = np.bincount(scenes.ids[detections.images.numpy()], inside, len(sizes))
    # The k-th smallest of n residuals covers k / (n + 1) of new ones. The rank counts from 0.
    return fields, _coverage_range((rank + 1) / (len(errors) + 1), covered, sizes, len(columns))


def _coverage_range(
    expected: float, covered: np.ndarray, sizes: np.ndarray, edges: int
) -> tuple[float, float] | None:
    """Return a range around ``expected``, given the covered and all true positives by scene."""
    variance = expected * (1 - expected)
    # With few boxes the scenes can agree by chance, but not better than independent edges do.
    error = max(float(ratio_error(covered, sizes)), (variance / edges / sizes.sum()) ** 0.5)
    # New scenes vary as much as these, which doubles the variance.
    margin = ndtri(0.975) * 2**0.5 * error * inflation(sizes)
    low, high = expit(logit(expected) + np.array([-margin, margin]) / variance).tolist()
    return (low, high) if np.isfinite(margin) else None


def _fit_scales(
    features: Features, labels: Tensor, folds: Tensor, growth: Tensor, repeats: float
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

    inputs = (*measure_inputs(features, labels), folds.repeat_interleave(6))
    members = fit_ensemble(*inputs, losses, outputs=2, prior=_WIDTH_PRIOR * repeats)
    return members.merged(), members.held_out(*inputs)


def _group_offsets(
    errors: Tensor, groups: Tensor, count: int, level: float, prior: float
) -> Tensor:
    """Return (count, 6) offsets that move each group's quantile towards the quantile of all."""
    offsets = torch.zeros(count, errors.size(1))
    # The size bands, the score bands and the classes are fitted in turn; twice, as they overlap.
    for family in groups.T.repeat(2, 1) if len(errors) else ():
        pooled = (errors - offsets[groups].sum(dim=1)).quantile(level, dim=0)
        for group in family.unique():
            own = groups[family == group]
            rest = errors[family == group] - offsets[own].sum(dim=1) + offsets[group]
            share = len(own) / (len(own) + prior)
            offsets[group] = share * (rest.quantile(level, dim=0) - pooled)
    return offsets
