"""Fit the learnt score and the probabilities."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.sparse import csr_matrix
from scipy.special import expit
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from ..labelled import LabelledBoxes
from .ensemble import Ensemble, fit_ensemble
from .examples import Examples
from .learnt import PROBABILITY_SIZES, groups_of, interpolate, recalibrated

_RANKER_PRIOR = 60.0  # weight decay, in boxes' worth of evidence
_KNOTS = 48
# The standard deviations of the prior on a group's offset and slope, in logits.
_GROUP_SPREADS = np.array([0.4, 0.1])


class Ranking(NamedTuple):
    """The network that rates each detection, and its held-out predictions."""

    examples: Examples  # with the held-out learnt scores, if there is a score map
    ranker: Ensemble
    logits: Tensor  # (N, 2) of the share of IoU thresholds that a box passes, and of passing 0.5
    score_map: Tensor = torch.zeros(2, 0)  # from quality to score; empty to keep the old scores

    def with_learnt_score(self, old_scores: Tensor) -> "Ranking":
        """Return a ranking whose k-th best quality maps to the k-th best of ``old_scores``.

        So about as many boxes pass any score threshold as before.
        """
        qualities = self.logits[:, 0].sigmoid()
        count = min(len(qualities), len(old_scores))
        ranks = np.unique(np.geomspace(1, count, _KNOTS).astype(int))[::-1].copy() - 1
        best = [each.sort(descending=True).values[ranks] for each in (qualities, old_scores)]
        knots = torch.cat([torch.zeros(2, 1), torch.stack(best), torch.ones(2, 1)], dim=1)
        # Equal knots would give equal scores to all boxes between them, and lose their order.
        knots = torch.lerp(knots, torch.linspace(0, 1, knots.size(1)).expand_as(knots), 1e-4)
        rescored = self.examples.detections.replace(scores=interpolate(qualities, knots))
        return self._replace(examples=self.examples.rematched(rescored), score_map=knots)


def fit_ranker(examples: Examples) -> Ranking:
    """Learn each detection's quality, and its probability of being a true positive at IoU 0.5."""
    hits, score_logits = examples.hits.float(), examples.features.boxes[:, :1]
    targets = torch.stack([hits.mean(dim=1), hits[:, 0]], dim=1)

    # The network adds `changes` to the score's logit, so without evidence the score stays.
    def losses(changes: Tensor, rows: Tensor) -> Tensor:
        logits, expected = changes + score_logits[rows], targets[rows].expand_as(changes)
        each = binary_cross_entropy_with_logits(logits, expected, reduction="none")
        return each.sum(dim=2) * examples.counted[rows]

    inputs = (examples.features.boxes, examples.detections.labels, examples.folds())
    prior = _RANKER_PRIOR * examples.scenes.repeats()
    members = fit_ensemble(*inputs, losses, 2, prior, batch=2048)  # as most rows are plainly false
    return Ranking(examples, members.merged(), members.held_out(*inputs) + score_logits)


def fit_probabilities(labelled: LabelledBoxes, logits: Tensor) -> tuple[Tensor, LabelledBoxes]:
    """Correct (N,) held-out logits within each size band, score band and class.

    This is a logistic regression on the logit, with an offset and a slope for each group.

    Returns:
        The (groups, 2) offsets and slopes, and the detections with corrected probabilities.
    """
    groups, matches = (
        groups_of(labelled.boxes, labelled.sizes, PROBABILITY_SIZES),
        labelled.match([0.5]),
    )
    count = int(groups.max()) + 2  # the last row serves classes that have no detection here
    counted = matches.detections.rows[~matches.ignored[0]]
    rows, x = groups.numpy()[counted], logits.double().numpy()[counted]
    is_true, starts = matches.matched[0, ~matches.ignored[0]] >= 0, np.arange(0, rows.size + 1, 3)
    members = csr_matrix((np.ones(rows.size), rows.ravel(), starts), (len(rows), count))
    terms = np.column_stack([np.ones_like(x), x]) * _GROUP_SPREADS
    prior = labelled.scenes.repeats()

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        corrected = x + (members @ flat.reshape(count, 2) * terms).sum(axis=1)
        loss = (np.logaddexp(0, corrected) - is_true * corrected).sum() + prior * flat @ flat / 2
        gradient = members.T @ ((expit(corrected) - is_true)[:, None] * terms)
        return loss, gradient.ravel() + prior * flat

    best = minimize(loss_and_gradient, np.zeros(2 * count), jac=True, method="L-BFGS-B", tol=1e-6)
    corrections = torch.from_numpy(best.x.reshape(count, 2) * _GROUP_SPREADS).float()
    corrected = labelled.boxes.replace(
        probabilities=recalibrated(logits, corrections, groups).sigmoid()
    )
    return corrections, labelled.with_boxes(corrected)
