"""Choose each class's score threshold for a recall or a precision, with 90% confidence."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse import coo_matrix
from scipy.special import betaincinv
from torch import Tensor

from ..bootstrap import prediction_inflation, ratio_error
from ..labelled import LabelledBoxes

_POINTS = 101  # thresholds for each class, evenly spread over its true positives
# The chance that the true value is below its bound. It is under 10%, because the images on which
# a target is checked are a sample too.
_RISK = 0.05


class Thresholds(NamedTuple):
    """A score threshold for each class."""

    target: str  # such as "a recall of 90%"; empty for a fixed score
    scores: Tensor  # (C + 1,) by label; 0 keeps every box, and the last serves all further labels
    unmet: dict[int, str]  # for a class that cannot reach the target, what it can, if that is known

    @classmethod
    def fixed(cls, score: float) -> "Thresholds":
        """Return one threshold for all classes."""
        if not 0 <= score <= 1:
            raise ValueError(f"The score threshold must be in [0, 1], not {score:g}.")
        return cls("", torch.tensor([float(score)]), {})

    def keep(self, detections: Any) -> Tensor:
        """Return the (N,) mask of a table's or an ``InstanceData``'s boxes that pass."""
        labels = detections.labels.clamp(max=len(self.scores) - 1)
        return detections.scores >= self.scores.to(labels.device).index_select(0, labels)

    def by_class(self, classes: Sequence[str]) -> dict[str, float]:
        """Return the thresholds by class name."""
        values = self.scores.tolist()
        return {name: values[min(label, len(values) - 1)] for label, name in enumerate(classes)}

    def notes(self, classes: Sequence[str]) -> list[str]:
        """Return sentences on the classes that keep all of their boxes."""
        if not self.target:
            return []
        unseen = dict.fromkeys(range(len(self.scores) - 1, len(classes)), "")
        unmet = {repr(classes[label]): reach for label, reach in (self.unmet | unseen).items()}
        notes = [
            f"{name} cannot reach {self.target}, so all its boxes are kept. It can reach {reach}."
            for name, reach in unmet.items()
            if reach
        ]
        if rare := ", ".join(name for name, reach in unmet.items() if not reach):
            notes.append(
                f"Too few calibration objects for a threshold, so all boxes are kept: {rare}."
            )
        return notes


class Curves(NamedTuple):
    """Each class's held-out recall and precision at IoU 0.5. Every field is (C, K).

    The thresholds ascend from 0. A ``least`` value is a lower confidence bound.
    """

    thresholds: Tensor
    recall: Tensor
    precision: Tensor
    least_recall: Tensor
    least_precision: Tensor

    @classmethod
    def fit(cls, labelled: LabelledBoxes) -> "Curves":
        """Measure the curves, with bounds that count scenes and not boxes."""
        matches, scenes, repeats = labelled.match([0.5]), labelled.scenes, labelled.scenes.repeats()
        objects, detections = matches.objects[matches.counted], matches.detections
        is_true, counted, curves = matches.matched[0] >= 0, ~matches.ignored[0], []

        def passing(rows: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
            """Count the rows that pass each threshold, as (scenes, K)."""
            highest = thresholds.searchsorted(detections.scores[rows], "right") - 1
            cells = (scenes.ids[detections.images[rows]], highest)
            counts = coo_matrix((np.ones(len(highest)), cells), (scenes.total, _POINTS)).toarray()
            return counts[:, ::-1].cumsum(axis=1)[:, ::-1]

        for label in range(objects.labels.max() + 1):
            own = counted & (detections.labels == label)
            scores = np.append(np.sort(detections.scores[own & is_true]), np.float32(1))
            places = np.linspace(0, max(len(scores) - 2, 0), _POINTS - 1).astype(int)
            thresholds = np.append(np.float32(0), scores[places])
            found, kept = passing(own & is_true, thresholds), passing(own, thresholds)
            totals = scenes.sizes(objects.images[objects.labels == label])
            recall, precision = (
                _share(found, wholes, prediction_inflation(totals), repeats)
                for wholes in (totals[:, None], kept)
            )
            curves.append([thresholds, recall[0], precision[0], recall[1], precision[1]])
        return cls(*torch.tensor(np.array(curves), dtype=torch.float32).unbind(1))

    def choose(self, recall: float | None, precision: float | None) -> Thresholds:
        """Return the highest thresholds that give ``recall``, or the lowest for ``precision``."""
        target = recall or precision or 0
        bounds = self.least_recall if recall else self.least_precision
        scores, unmet = torch.zeros(len(bounds) + 1), {}
        for label, bound in enumerate(bounds):
            if len(meeting := self.thresholds[label, bound >= target]):
                scores[label] = meeting[-1 if recall else 0]
                continue
            best = int(bound.argmax())
            reach = (
                f"a precision of {bound[best]:.0%}, at a recall of {self.recall[label, best]:.0%}"
            )
            if recall:
                reach = (
                    f"a recall of {bound[0]:.0%}, at a precision of {self.precision[label, 0]:.0%}"
                )
            unmet[label] = f"{reach}, with 90% confidence" if bound[best] > 0 else ""
        return Thresholds(
            f"a {'recall' if recall else 'precision'} of {100 * target:g}%", scores, unmet
        )


def _share(
    parts: np.ndarray, wholes: np.ndarray, widening: float, repeats: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return (K,) shares and their lower bounds, given (scenes, K) counts.

    The bound is Clopper and Pearson's, for the number of independent boxes that would give the
    standard error between these scenes (Korn and Graubard, 1998). It is 0 if scenes are too few.
    """
    totals = wholes.sum(axis=0)
    shares = parts.sum(axis=0) / totals.clip(min=1)
    # Where the scenes show no variation, all that is known is how many of the images are frames.
    variances = np.square(ratio_error(parts, wholes))
    counts = np.where(variances > 0, shares * (1 - shares) / (variances + 1e-12), totals / repeats)
    counts = np.minimum(counts, totals) / widening**2
    return shares, np.nan_to_num(betaincinv(shares * counts, (1 - shares) * counts + 1, _RISK))
