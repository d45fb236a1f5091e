"""Measure the quality of intervals and probabilities, and compare intervals with baselines."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .boxes import box_area, edge_sizes
from .coverage import Coverage
from .matching import AREAS, Matches

SCORE_BANDS = dict(low=(0, 0.3), middle=(0.3, 0.7), high=(0.7, np.inf))


def contains(intervals: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return whether (...) values lie in (..., 2) intervals, allowing for float32 rounding."""
    return (intervals[..., 0] - 1e-4 <= values) & (values <= intervals[..., 1] + 1e-4)


def interval_quality(matches: Matches, description: Mapping[str, Any]) -> dict[str, Any]:
    """Measure the intervals of the true positives at the first IoU threshold.

    The intervals (``ours``) are compared with three conformal baselines: ``constant`` width, width
    ``proportional`` to the box size, and the latter ``clipped`` to the image. The baselines are
    cross-validated on two halves of the images, and left out if a half has too few boxes.

    Args:
        matches: Detections with ``edge_intervals`` and ``limits``, matched to the ground truth.
        description: The result of the calibrator's ``describe``.

    Returns:
        ``level``, ``joint``, the number of ``boxes`` by group, and ``methods``. A method has its
        ``coverage`` by group, its mean ``width`` in pixels, its ``interval_score`` (Gneiting and
        Raftery, 2007; relative to the object size, lower is better), and its ``reliability`` as
        (level, coverage) pairs. Detections with ``size_intervals`` also give ``sizes`` and
        ``probabilities``.
    """
    detections, objects = matches.pairs()
    coverage = Coverage(description["level"], description["joint"])
    if not len(detections.scores):
        return dict(vars(coverage), boxes={"all": 0}, methods={})
    boxes, limits = detections.bboxes, detections.limits
    truth = objects.bboxes.clip(0, limits)
    residuals = np.abs(truth - boxes)
    areas = box_area(truth)
    groups = {name: (areas >= low) & (areas < high) for name, (low, high) in AREAS.items()}
    for name, (low, high) in SCORE_BANDS.items():
        groups[f"{name}_score"] = (detections.scores >= low) & (detections.scores < high)

    def share_covered(inside: np.ndarray) -> float:
        return float((inside.all(axis=1) if coverage.joint else inside).mean())

    def measure(intervals: np.ndarray, half_widths: Mapping[float, np.ndarray]) -> dict[str, Any]:
        low, high = intervals[..., 0], intervals[..., 1]
        missed_by = (low - truth).clip(min=0) + (truth - high).clip(min=0)
        score = high - low + 2 / (1 - coverage.level) * missed_by
        inside = contains(intervals, truth)
        return dict(
            coverage={
                name: share_covered(inside[rows]) for name, rows in groups.items() if rows.any()
            },
            width=float((high - low).mean()),
            interval_score=float((score / edge_sizes(truth).clip(min=1)).mean()),
            reliability=[
                (level, share_covered(residuals <= half_width))
                for level, half_width in half_widths.items()
            ],
        )

    # Take the half-width on the side of the ground truth. If the image border clipped that side,
    # take the larger of the two.
    intervals = detections.edge_intervals
    ends = np.where(truth > boxes, intervals[..., 1], intervals[..., 0])
    larger = np.abs(intervals - boxes[..., None]).max(axis=2)
    half_width = np.where((ends <= 0) | (ends >= limits), larger, np.abs(ends - boxes))
    half_widths = {level: half_width * factors for level, factors in description["relative_widths"]}
    methods = dict(ours=measure(intervals, half_widths))

    odd = np.unique(detections.images, return_inverse=True)[1] % 2 == 1
    fewest = min(odd.sum(), (~odd).sum())
    levels = [level for level in half_widths if Coverage(level).boxes_needed <= fewest]
    for name, scales in (("constant", np.ones_like(boxes)), ("proportional", edge_sizes(boxes))):
        if coverage.level in levels:
            fitted = {
                level: scales
                * _cross_fitted(residuals / scales, odd, Coverage(level, coverage.joint))
                for level in levels
            }
            intervals = boxes[..., None] + fitted[coverage.level][..., None] * [-1, 1]
            methods[name] = measure(intervals, fitted)
    if "proportional" in methods:
        methods["clipped"] = measure(intervals.clip(0, limits[..., None]), fitted)
    counts = {name: int(rows.sum()) for name, rows in groups.items()}
    quality = dict(vars(coverage), boxes=counts, methods=methods)
    if detections.size_intervals is not None:
        intervals = detections.size_intervals
        inside = contains(intervals, edge_sizes(truth)[:, :2])
        quality["sizes"] = dict(
            coverage=share_covered(inside), width=float(np.diff(intervals).mean())
        )
        quality["probabilities"] = probability_quality(matches)
    return quality


def probability_quality(matches: Matches) -> dict[str, float]:
    """Return the ``brier`` score and the expected calibration ``error`` of the probabilities.

    The error uses ten equal bins, and leaves out the first (probabilities below 0.1).
    """
    counted = ~matches.ignored[0]
    stated, is_true = matches.detections.probabilities[counted], matches.matched[0, counted] >= 0
    bins = np.minimum(stated * 10, 9).astype(int)
    gaps = np.abs(np.bincount(bins, stated - is_true, minlength=10))[1:]
    error = gaps.sum() / max((bins > 0).sum(), 1)
    return dict(brier=float(np.square(stated - is_true).mean()), error=float(error))


def _cross_fitted(residuals: np.ndarray, odd: np.ndarray, coverage: Coverage) -> np.ndarray:
    """Return, for each row, the conformal quantile of the residuals in the other half."""
    residuals = residuals.max(axis=1, keepdims=True) if coverage.joint else residuals
    of_odd, of_even = (
        np.sort(residuals[half], axis=0)[coverage.rank(half.sum())] for half in (odd, ~odd)
    )
    return np.where(odd[:, None], of_even, of_odd)
