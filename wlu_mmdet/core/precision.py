"""COCO's average precision, and its paired bootstrap over images.

A resample only changes how often each image counts. So boxes are matched once, and all resamples
are scored together as weights.
"""

import numpy as np

from .matching import Matches

RESAMPLES = 500
_RECALLS = np.linspace(0, 1, 101)
_MAX_CELLS = 2**23  # resamples times detections at once


def average_precision(matches: Matches, weights: np.ndarray | None = None) -> np.ndarray:
    """Return AP in [0, 1] at each threshold, averaged over the classes that have objects.

    Args:
        weights: (R, images): how often each image counts. Without it, each counts once.

    Returns:
        (R, T), or (T,) without ``weights``. NaN where there are no objects.
    """
    detections, objects = matches.detections, matches.objects
    if weights is None:
        count = max(detections.images.max(initial=0), objects.images.max(initial=0)) + 1
        return average_precision(matches, np.ones((1, count)))[0]

    return mean_of_classes(class_precisions(matches, weights), weights, matches)


def mean_of_classes(
    aps: dict[int, np.ndarray], weights: np.ndarray, matches: Matches
) -> np.ndarray:
    each = np.reshape(list(aps.values()), (len(aps), len(weights), len(matches.matched)))
    counts = (~np.isnan(each)).sum(axis=0)
    return np.nansum(each, axis=0) / np.where(counts > 0, counts, np.nan)


def class_precisions(matches: Matches, weights: np.ndarray) -> dict[int, np.ndarray]:
    """Return each class's (R, T) AP. It is NaN for a resample without objects of the class."""
    detections, objects, aps = matches.detections, matches.objects, {}
    for label in np.unique(objects.labels[matches.counted]).tolist():
        rows = np.flatnonzero(detections.labels == label)
        with_objects = objects.images[matches.counted & (objects.labels == label)]
        wanted = weights @ np.bincount(with_objects, minlength=weights.shape[1])[:, None]
        marks = (matches.matched[:, rows] >= 0, matches.ignored[:, rows])
        step = max(_MAX_CELLS // max(len(rows), 1), 1)
        parts = [
            _of_class(weights[part][:, detections.images[rows]], *marks, wanted[part].clip(min=1))
            for part in (slice(start, start + step) for start in range(0, len(weights), step))
        ]
        aps[label] = np.where(wanted > 0, np.concatenate(parts), np.nan)
    return aps


def precision_and_recall(matches: Matches, label: int | None = None) -> dict[str, np.ndarray]:
    """Give both, and F1, at scores from 0.01 to 0.99, for one class or for all together."""
    rows, wanted = ~matches.ignored[0], matches.counted
    if label is not None:
        rows = rows & (matches.detections.labels == label)
        wanted = wanted & (matches.objects.labels == label)
    thresholds = np.arange(1, 100) / 100
    kept = (-matches.detections.scores[rows]).searchsorted(-thresholds, "right")
    hits = np.append(0, (matches.matched[0, rows] >= 0).cumsum())[kept]
    precision, recall = hits / np.where(kept > 0, kept, np.nan), hits / wanted.sum()
    f1 = 2 * hits / (kept + wanted.sum())
    return dict(threshold=thresholds, precision=precision, recall=recall, F1=f1)


def _of_class(
    weights: np.ndarray, true: np.ndarray, ignored: np.ndarray, wanted: np.ndarray
) -> np.ndarray:
    """(R, N) weights, (T, N) marks and (R, 1) objects -> (R, T). Only true positives raise AP."""
    seen, columns = weights.cumsum(axis=1), []
    for hits, skipped in zip(true, ignored, strict=True):
        right = weights[:, hits].cumsum(axis=1)
        left_out = np.pad(weights[:, skipped].cumsum(axis=1), [(0, 0), (1, 0)])
        precision = right / (seen[:, hits] - left_out[:, skipped.cumsum()[hits]]).clip(min=1)
        envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        recalls_reached = _RECALLS.searchsorted(right / wanted, side="right")
        columns.append((envelope * np.diff(recalls_reached, prepend=0)).sum(axis=1))
    return np.stack(columns, axis=1) / len(_RECALLS)


def resamples(image_count: int, count: int = RESAMPLES) -> np.ndarray:
    """Return (1 + count, images) weights: all ones, and then seeded bootstrap resamples."""
    shares = np.full(image_count, 1 / image_count)
    drawn = np.random.default_rng(0).multinomial(image_count, shares, count)
    return np.vstack([np.ones(image_count), drawn])


def with_interval(values: np.ndarray) -> dict[str, float]:
    """Summarise a statistic of :func:`resamples` as its ``value`` and 95% ``low`` and ``high``."""
    low, high = np.nanpercentile(values[1:], [2.5, 97.5])
    return dict(value=float(values[0]), low=float(low), high=float(high))
