"""COCO's average precision, under any number of weightings of the images at once."""

import numpy as np
from scipy.sparse import csr_matrix

from .matching import Matches

_RECALLS = np.linspace(0, 1, 101)
_MAX_CELLS = 2**18  # resamples times detections at once, so that the arrays stay in the cache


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
    """Return the (R, T) mean of :func:`class_precisions`, over the classes that have objects."""
    each = np.reshape(list(aps.values()), (len(aps), len(weights), len(matches.matched)))
    counts = (~np.isnan(each)).sum(axis=0)
    return np.nansum(each, axis=0) / np.where(counts > 0, counts, np.nan)


def class_precisions(matches: Matches, weights: np.ndarray) -> dict[int, np.ndarray]:
    """Return each class's (R, T) AP, by label. It is NaN for a resample without its objects."""
    detections, objects, aps = matches.detections, matches.objects, {}
    for label in np.unique(objects.labels[matches.counted]).tolist():
        with_objects = objects.images[matches.counted & (objects.labels == label)]
        totals = weights @ np.bincount(with_objects, minlength=weights.shape[1])[:, None]
        rows = np.flatnonzero(detections.labels == label)
        images, true, ignored = (
            detections.images[rows],
            matches.matched[:, rows] >= 0,
            matches.ignored[:, rows],
        )

        # Most detections are false at every threshold, and only their number matters. So each run
        # of them is merged with the next detection that is not, by a sparse (runs, images) matrix.
        ends = (true | ignored).any(axis=0)
        shape = (ends.sum() + 1, weights.shape[1])
        runs = csr_matrix((np.ones(len(rows)), (ends.cumsum() - ends, images)), shape)[:-1]
        step, parts = max(_MAX_CELLS // shape[0], 1), []
        for part in (slice(start, start + step) for start in range(0, len(weights), step)):
            ranks = (runs @ weights[part].T).T.cumsum(axis=1)
            marks = (true[:, ends], ignored[:, ends])
            parts.append(_class_ap(weights[part][:, images[ends]], ranks, *marks, totals[part]))
        aps[label] = np.where(totals > 0, np.concatenate(parts), np.nan)
    return aps


def precision_and_recall(matches: Matches, label: int | None = None) -> dict[str, np.ndarray]:
    """Return precision, recall and F1 at thresholds from 0.01 to 0.99, for one class or all."""
    rows, objects = ~matches.ignored[0], matches.counted
    if label is not None:
        rows = rows & (matches.detections.labels == label)
        objects = objects & (matches.objects.labels == label)
    thresholds = np.arange(1, 100) / 100
    kept = (-matches.detections.scores[rows]).searchsorted(-thresholds, "right")
    hits = np.append(0, (matches.matched[0, rows] >= 0).cumsum())[kept]
    precision, recall = hits / np.where(kept > 0, kept, np.nan), hits / objects.sum()
    f1 = 2 * hits / (kept + objects.sum())
    return dict(threshold=thresholds, precision=precision, recall=recall, F1=f1)


def _class_ap(
    weights: np.ndarray,
    ranks: np.ndarray,
    true: np.ndarray,
    ignored: np.ndarray,
    totals: np.ndarray,
) -> np.ndarray:
    """Return the (R, T) AP of one class, with COCO's 101-point interpolation.

    Args:
        weights: (R, N) how often each detection counts.
        ranks: (R, N) how many detections there are up to each, with itself.
        true: (T, N) the true positives.
        ignored: (T, N) the detections that are neither true nor false.
        totals: (R, 1) the number of objects.
    """
    aps = []
    for is_true, is_ignored in zip(true, ignored, strict=True):
        found = weights[:, is_true].cumsum(axis=1)
        skipped = np.pad(weights[:, is_ignored].cumsum(axis=1), [(0, 0), (1, 0)])
        precision = found / (ranks[:, is_true] - skipped[:, is_ignored.cumsum()[is_true]]).clip(
            min=1
        )
        envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        recalls_reached = _RECALLS.searchsorted(found / totals.clip(min=1), side="right")
        aps.append((envelope * np.diff(recalls_reached, prepend=0)).sum(axis=1))
    return np.stack(aps, axis=1) / len(_RECALLS)
