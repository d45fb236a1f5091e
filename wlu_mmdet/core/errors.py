"""False positives, and how well uncertainty ranks the errors of true ones."""

import numpy as np
from scipy.stats import spearmanr

from .boxes import EDGES, edge_sizes
from .matching import Matches


def positives_at_score(matches: Matches, score: float) -> tuple[np.ndarray, np.ndarray]:
    """Count, at each threshold, the true and the false positives that reach ``score``."""
    kept = (matches.detections.scores >= score) & ~matches.ignored
    true = matches.matched >= 0
    return (kept & true).sum(axis=1), (kept & ~true).sum(axis=1)


def false_positives_to_find(matches: Matches, counts: np.ndarray) -> np.ndarray:
    """Count the false positives that it takes to find so many objects, at each threshold.

    Unlike a count at a fixed score, this does not fall when all scores are lowered. It is NaN
    where the detections never find that many.
    """
    result = np.full(len(counts), np.nan)
    for i, (matched, count) in enumerate(zip(matches.matched, counts, strict=True)):
        scores = [np.inf, *matches.detections.scores[matched >= 0]]  # that find 0, 1, 2, ...
        if count < len(scores):
            result[i] = positives_at_score(matches, scores[count])[1][i]
    return result


def uncertainty_and_error(matches: Matches) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Give each coordinate's predicted std and absolute error, for the true positives.

    Errors and edge stds are relative to the box's size. In pixels, size alone would rank them.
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
    """Spearman's correlation of each coordinate's uncertainty with its error, or NaN."""
    return {
        name: float(spearmanr(stds, errors)[0]) if len(set(stds.tolist())) > 1 else np.nan
        for name, (stds, errors) in uncertainty_and_error(matches).items()
    }
