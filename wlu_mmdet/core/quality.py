"""How well intervals hold, beside two calibrated baselines."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .boxes import box_area, edge_sizes
from .coverage import Coverage
from .matching import AREAS, Matches

SCORE_BANDS = dict(low=(0, 0.3), middle=(0.3, 0.7), high=(0.7, np.inf))


def contains(intervals: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Test (..., 2) intervals, allowing for the float32 rounding of one that ends on the border."""
    return (intervals[..., 0] - 1e-4 <= values) & (values <= intervals[..., 1] + 1e-4)


def interval_quality(matches: Matches, description: Mapping[str, Any]) -> dict[str, Any]:
    """Measure the intervals of the true positives at the first threshold.

    Args:
        matches: Its detections have ``edge_intervals``, and their images' ``limits``.
        description: From the calibration's ``describe``.

    Returns:
        For ``ours``, ``constant`` width, width ``proportional`` to the box's size, and the latter
        ``clipped`` to the image as ours are: coverage,
        overall and by group; width in pixels; the interval score (Gneiting and Raftery, 2007) over
        the object's size, lower being better; and coverage at other levels. The baselines are
        calibrated on one half of these images for the other, and left out if those are too few.
    """
    detections, objects = matches.pairs()
    coverage = Coverage(description["level"], description["joint"])
    if not len(detections.scores):
        return dict(vars(coverage), boxes={"all": 0}, methods={})
    boxes, limits = detections.bboxes, detections.limits
    truth = objects.bboxes.clip(0, limits)
    errors = np.abs(truth - boxes)
    areas = box_area(truth)
    groups = {name: (areas >= low) & (areas < high) for name, (low, high) in AREAS.items()}
    for name, (low, high) in SCORE_BANDS.items():
        groups[f"{name}_score"] = (detections.scores >= low) & (detections.scores < high)

    def held(inside: np.ndarray) -> float:
        return float((inside.all(axis=1) if coverage.joint else inside).mean())

    def measure(intervals: np.ndarray, reaches: Mapping[float, np.ndarray]) -> dict[str, Any]:
        low, high = intervals[..., 0], intervals[..., 1]
        missed_by = (low - truth).clip(min=0) + (truth - high).clip(min=0)
        score = high - low + 2 / (1 - coverage.level) * missed_by
        inside = contains(intervals, truth)
        return dict(
            coverage={name: held(inside[rows]) for name, rows in groups.items() if rows.any()},
            width=float((high - low).mean()),
            interval_score=float((score / edge_sizes(truth).clip(min=1)).mean()),
            reliability=[(level, held(errors <= reach)) for level, reach in reaches.items()],
        )

    # Where the border cut the side that matters, the other side stands in for its true reach.
    sides, side = (
        np.abs(detections.edge_intervals - boxes[..., None]),
        (truth > boxes)[..., None],
    )
    ends, reach = (
        np.take_along_axis(x, 1 * side, 2)[..., 0] for x in (detections.edge_intervals, sides)
    )
    reach = np.where((ends <= 0) | (ends >= limits), sides.max(axis=2), reach)
    reaches = {level: reach * factors for level, factors in description["relative_widths"]}
    methods = dict(ours=measure(detections.edge_intervals, reaches))

    odd = np.unique(detections.images, return_inverse=True)[1] % 2 == 1
    fewest = min(odd.sum(), (~odd).sum())
    levels = [level for level in reaches if Coverage(level).boxes_needed <= fewest]
    for name, units in (("constant", np.ones_like(boxes)), ("proportional", edge_sizes(boxes))):
        if coverage.level in levels:
            fitted = {
                level: units * _cross_fitted(errors / units, odd, Coverage(level, coverage.joint))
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
        quality["sizes"] = dict(coverage=held(inside), width=float(np.diff(intervals).mean()))
        quality["probabilities"] = probability_quality(matches)
    return quality


def probability_quality(matches: Matches) -> dict[str, float]:
    """Give the Brier score, and the mean gap to the share of hits in the bins above 0.1 of ten."""
    counted = ~matches.ignored[0]
    stated, hits = matches.detections.probabilities[counted], matches.matched[0, counted] >= 0
    bins = np.minimum(stated * 10, 9).astype(int)
    gaps = np.abs(np.bincount(bins, stated - hits, minlength=10))[1:]
    error = gaps.sum() / max((bins > 0).sum(), 1)
    return dict(brier=float(np.square(stated - hits).mean()), error=float(error))


def _cross_fitted(errors: np.ndarray, odd: np.ndarray, coverage: Coverage) -> np.ndarray:
    """Give each row the conformal quantile of the other half's errors."""
    errors = errors.max(axis=1, keepdims=True) if coverage.joint else errors
    of_odd, of_even = (
        np.sort(errors[half], axis=0)[coverage.rank(half.sum())] for half in (odd, ~odd)
    )
    return np.where(odd[:, None], of_even, of_odd)
