"""Test whether intervals and probabilities are calibrated within groups of detections."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.special import ndtri

from .bootstrap import Bootstrap
from .boxes import box_area, edge_sizes
from .calibration.features import MEASURES
from .matching import Matches
from .quality import contains
from .scenes import natural_key
from .table import BoxTable

_SIZES, _SCORES = (0, 16, 32, 96, np.inf), (0, 0.3, 0.7, np.inf)
# Calibration has sampling error too, so smaller gaps are not flagged even if they are significant.
_COVERAGE_SLACK, _PROBABILITY_SLACK = 0.02, 0.03

Groups = dict[tuple[str, str], np.ndarray]  # from a kind and a name to a mask of rows


def _groups(rows: BoxTable, classes: Sequence[str], image_groups: Sequence[str] | None) -> Groups:
    def bands(values: np.ndarray, bounds: Sequence[float], unit: str) -> dict[str, np.ndarray]:
        return {
            f"{low:g} to {high:g}{unit}" if high < np.inf else f"over {low:g}{unit}": (
                (values >= low) & (values < high)
            )
            for low, high in pairwise(bounds)
        }

    names = np.array(image_groups or [""])[rows.images if image_groups else []]
    kinds = dict(
        all={"all": np.ones(len(rows.scores), bool)},
        group={name: names == name for name in sorted(set(image_groups or ()), key=natural_key)},
        size=bands(np.sqrt(box_area(rows.bboxes)), _SIZES, " px"),
        score=bands(rows.scores, _SCORES, ""),
    )
    kinds["class"] = {name: rows.labels == label for label, name in enumerate(classes)}
    return {(kind, name): mask for kind, masks in kinds.items() for name, mask in masks.items()}


def _flag(rows: list[dict], gaps: list[float], min_errors: list[float], slack: float) -> None:
    """Set ``flagged`` where a gap exceeds ``slack`` and is significant (Bonferroni, 2.5%)."""
    limit = -ndtri(0.025 / max(sum(np.isfinite(row["standard_error"]) for row in rows), 1))
    for row, gap, min_error in zip(rows, gaps, min_errors, strict=True):
        margin = limit * np.maximum(row["standard_error"], min_error)  # NaN if it is not tested
        row["flagged"] = bool(gap > slack and gap > margin)


def coverage_by_group(
    matches: Matches,
    coverage: Mapping[str, Any],
    classes: Sequence[str],
    image_groups: Sequence[str] | None,
    bootstrap: Bootstrap,
) -> list[dict]:
    """Measure the coverage of the true positives' intervals, and flag groups where it is too low.

    Args:
        matches: Detections with ``edge_intervals`` and ``limits``, matched to the ground truth.
        coverage: The ``level`` and ``joint`` setting of the intervals.
        classes: The name of each label.
        image_groups: The user's group name for each image, or None.
        bootstrap: The resamples of the scenes.

    Returns:
        A dict for each non-empty group, with all boxes first. It has the group's ``kind``, ``name``
        and number of ``boxes``; the coverage as ``value``, with ``low``, ``high`` and
        ``standard_error`` (NaN for a small group); and ``flagged``.
    """
    detections, objects = matches.pairs()
    truth, intervals = objects.bboxes.clip(0, detections.limits), detections.edge_intervals
    if detections.size_intervals is not None:
        truth = np.hstack([truth, edge_sizes(truth)[:, :2]])
        intervals = np.hstack([intervals, detections.size_intervals])
    inside = contains(intervals, truth)
    covered: Any = inside[:, :4].all(axis=1) if coverage["joint"] else inside[:, :4].mean(axis=1)
    groups = _groups(detections, classes, image_groups)
    parts = {key: (covered, mask) for key, mask in groups.items()}
    for name, column in zip(MEASURES, inside.T, strict=False):
        parts["edge", name] = (column, groups["all", "all"])
    rows = [
        dict(kind=kind, name=name, boxes=int(mask.sum()))
        | bootstrap.mean(values[mask], detections.images[mask], (0, 1))
        for (kind, name), (values, mask) in parts.items()
        if mask.any()
    ]
    level = coverage["level"]
    min_errors = [(level * (1 - level) / row["boxes"] / 3) ** 0.5 for row in rows]
    _flag(rows, [level - row["value"] for row in rows], min_errors, _COVERAGE_SLACK)
    return rows


def probabilities_by_group(
    matches: Matches,
    classes: Sequence[str],
    image_groups: Sequence[str] | None,
    bootstrap: Bootstrap,
) -> list[dict]:
    """Compare probabilities above 0.1 with the share of true positives, and flag biased groups.

    The arguments are as in :func:`coverage_by_group`.

    Returns:
        Dicts as from :func:`coverage_by_group`. ``stated`` is the mean probability, and ``value``
        is the share of true positives minus ``stated``: negative if probabilities are too high.
    """
    likely = ~matches.ignored[0] & (matches.detections.probabilities > 0.1)
    detections, is_true = matches.detections[likely], matches.matched[0, likely] >= 0
    stated, rows, min_errors = detections.probabilities, [], []
    for (kind, name), mask in _groups(detections, classes, image_groups).items():
        if mask.any():
            gap = bootstrap.mean(is_true[mask] - stated[mask], detections.images[mask], (-1, 1))
            gap["boxes"] = int(mask.sum())
            rows.append(dict(kind=kind, name=name, stated=float(stated[mask].mean()), **gap))
            min_errors.append(np.sqrt((stated * (1 - stated))[mask].sum()) / mask.sum())
    _flag(rows, [abs(row["value"]) for row in rows], min_errors, _PROBABILITY_SLACK)
    return rows


def reliability(matches: Matches, bootstrap: Bootstrap) -> list[dict]:
    """Return the mean ``stated`` probability and the share of true positives, in ten equal bins."""
    counted = ~matches.ignored[0]
    stated, images = matches.detections.probabilities[counted], matches.detections.images[counted]
    is_true, bins = matches.matched[0, counted] >= 0, np.minimum(stated * 10, 9).astype(int)
    return [
        dict(bootstrap.mean(is_true[rows], images[rows], (0, 1)), stated=float(stated[rows].mean()))
        for rows in (bins == each for each in np.unique(bins))
    ]
