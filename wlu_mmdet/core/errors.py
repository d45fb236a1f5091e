"""Count false positives, and measure how well uncertainty ranks the errors of true positives."""

import numpy as np
from scipy.stats import spearmanr

from .boxes import EDGES, edge_sizes
from .matching import Matches


def positives_at_score(matches: Matches, score: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the (T,) counts of true and false positives with at least ``score``, for T IoUs."""
    kept = (matches.detections.scores >= score) & ~matches.ignored
    true = matches.matched >= 0
    return (kept & true).sum(axis=1), (kept & ~true).sum(axis=1)


def false_positives_to_find(matches: Matches, counts: np.ndarray) -> np.ndarray:
    """Count false positives at the highest score threshold that gives ``counts`` true positives.

    Unlike a count at a fixed score, this count does not fall when all scores are lowered.

    Args:
        matches: Detections matched at T IoU thresholds.
        counts: (T,) the number of true positives to reach at each IoU threshold.

    Returns:
        (T,) counts. NaN where there are fewer true positives than requested.
    """
    result = np.full(len(counts), np.nan)
    for i, (matched, count) in enumerate(zip(matches.matched, counts, strict=True)):
        scores = [np.inf, *matches.detections.scores[matched >= 0]]  # by objects found
        if count < len(scores):
            result[i] = positives_at_score(matches, scores[count])[1][i]
    return result


def uncertainty_and_error(matches: Matches) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return the (N,) predicted stds and absolute errors of the true positives, by coordinate.

    The keys are x, y, w and h if the detections have ``variances``, and x1, y1, x2 and y2 if they
    have ``edge_stds``. Errors and edge stds are relative to the box size, because in pixels both
    would correlate through the size alone.
    """
    detections, objects = matches.pairs()
    sizes = edge_sizes(detections.bboxes)
    errors = (objects.bboxes - detections.bboxes) / sizes
    pairs = {}
    if detections.variances is not None:
        growth = np.log(edge_sizes(objects.bboxes) / sizes)[:, :2]
        encoded = np.hstack([(errors[:, :2] + errors[:, 2:]) / 2, growth])
        for i, name in enumerate("xywh"):
            pairs[name] = (np.sqrt(detections.variances[:, i]), np.abs(encoded[:, i]))
    if detections.edge_stds is not None:
        for i, name in enumerate(EDGES):
            pairs[name] = (detections.edge_stds[:, i] / sizes[:, i], np.abs(errors[:, i]))
    return pairs


def rank_correlations(matches: Matches) -> dict[str, float]:
    """Return Spearman's correlation of std with error by coordinate; NaN if the std is constant."""
    return {
        name: float(spearmanr(stds, errors)[0]) if len(set(stds.tolist())) > 1 else np.nan
        for name, (stds, errors) in uncertainty_and_error(matches).items()
    }
