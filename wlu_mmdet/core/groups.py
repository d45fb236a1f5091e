"""Whether intervals and probabilities hold within groups, allowing for chance."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.stats import norm

from .boxes import box_area, edge_sizes
from .calibration.features import MEASURES
from .matching import Matches
from .quality import contains
from .table import BoxTable

_SIZES, _SCORES = (0, 16, 32, 96, np.inf), (0, 0.3, 0.7, np.inf)
_MIN_IMAGES, _MIN_BOXES = 5, 20  # fewer say nothing
# A calibration is itself a sample, so a smaller gap than these is no fault even if it is real.
_COVERAGE_SLACK, _PROBABILITY_SLACK = 0.02, 0.03

Groups = dict[tuple[str, str], np.ndarray]  # from a kind and a name to a mask of rows


def _groups(rows: BoxTable, classes: Sequence[str], own: Sequence[str] | None) -> Groups:
    def bands(values: np.ndarray, bounds: Sequence[float], unit: str) -> dict[str, np.ndarray]:
        return {
            f"{low:g} to {high:g}{unit}" if high < np.inf else f"over {low:g}{unit}": (
                (values >= low) & (values < high)
            )
            for low, high in pairwise(bounds)
        }

    names = np.array(own or [""])[rows.images if own else []]
    kinds = dict(
        all={"all": np.ones(len(rows.scores), bool)},
        group={name: names == name for name in sorted(set(own or ()))},
        size=bands(np.sqrt(box_area(rows.bboxes)), _SIZES, " px"),
        score=bands(rows.scores, _SCORES, ""),
    )
    kinds["class"] = {name: rows.labels == label for label, name in enumerate(classes)}
    return {(kind, name): mask for kind, masks in kinds.items() for name, mask in masks.items()}


def _mean(values: np.ndarray, images: np.ndarray, weights: np.ndarray) -> dict[str, Any]:
    """Give the mean over boxes, with its 95% interval and standard error from resampled images."""
    sums, counts = (np.bincount(images, each, weights.shape[1]) for each in (values, None))
    totals = weights @ counts
    means = (weights @ sums)[totals > 0] / totals[totals > 0]
    low, high = np.percentile(means[1:], [2.5, 97.5])
    enough = len(values) >= _MIN_BOXES and (counts > 0).sum() >= _MIN_IMAGES
    error = float(means[1:].std()) if enough else None
    return dict(boxes=len(values), value=means[0], low=low, high=high, standard_error=error)


def _flag(rows: list[dict], gaps: list[float], least_errors: list[float], slack: float) -> None:
    """Mark rows so that, if all is well, any of them is marked on one dataset in 40 at most."""
    limit = norm.isf(0.025 / max(sum(row["standard_error"] is not None for row in rows), 1))
    for row, gap, least in zip(rows, gaps, least_errors, strict=True):
        error = row["standard_error"]
        row["flagged"] = bool(error is not None and gap > max(slack, limit * max(error, least)))


def coverage_by_group(
    matches: Matches,
    coverage: Mapping[str, Any],
    classes: Sequence[str],
    own: Sequence[str] | None,
    weights: np.ndarray,
) -> list[dict]:
    """Measure the true positives' intervals. A group is flagged if it falls short.

    Args:
        own: The user's group of each image.
        weights: From ``resamples``.
    """
    detections, objects = matches.pairs()
    truth, intervals = objects.bboxes.clip(0, detections.limits), detections.edge_intervals
    if detections.size_intervals is not None:
        truth = np.hstack([truth, edge_sizes(truth)[:, :2]])
        intervals = np.hstack([intervals, detections.size_intervals])
    inside = contains(intervals, truth)
    held: Any = inside[:, :4].all(axis=1) if coverage["joint"] else inside[:, :4].mean(axis=1)
    groups = _groups(detections, classes, own)
    parts = {key: (held, mask) for key, mask in groups.items()}
    for name, column in zip(MEASURES, inside.T, strict=False):
        parts["edge", name] = (column, groups["all", "all"])
    rows = [
        dict(kind=kind, name=name, **_mean(values[mask], detections.images[mask], weights))
        for (kind, name), (values, mask) in parts.items()
        if mask.any()
    ]
    level = coverage["level"]
    least = [(level * (1 - level) / row["boxes"] / 3) ** 0.5 for row in rows]
    _flag(rows, [level - row["value"] for row in rows], least, _COVERAGE_SLACK)
    return rows


def probabilities_by_group(
    matches: Matches, classes: Sequence[str], own: Sequence[str] | None, weights: np.ndarray
) -> list[dict]:
    """Give the share of hits less the mean probability, of the detections over 0.1."""
    likely = ~matches.ignored[0] & (matches.detections.probabilities > 0.1)
    detections, hits = matches.detections[likely], matches.matched[0, likely] >= 0
    stated, rows, least = detections.probabilities, [], []
    for (kind, name), mask in _groups(detections, classes, own).items():
        if mask.any():
            gap = _mean(hits[mask] - stated[mask], detections.images[mask], weights)
            rows.append(dict(kind=kind, name=name, stated=float(stated[mask].mean()), **gap))
            least.append(np.sqrt((stated * (1 - stated))[mask].sum()) / mask.sum())
    _flag(rows, [abs(row["value"]) for row in rows], least, _PROBABILITY_SLACK)
    return rows
