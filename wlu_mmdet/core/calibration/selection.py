"""Decide which steps of an upgrade to keep, by their gain in mAP on the calibration images."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from ..labelled import LabelledBoxes
from ..precision import average_precision, resamples
from .fit import Examples, Ranking, fit_ranker

_MIN_GAIN = 0.0005  # of mAP, out of 1. A step must also gain more than its standard error.
_RESAMPLES = 40  # for that standard error
_MIN_IMAGES, _MIN_TRUE_POSITIVES = 50, 200  # for a learnt score


class StepSelector:
    """Greedy forward selection: each step is compared with the best detections so far.

    Args:
        baseline: The detections before any step.

    Attributes:
        mean_aps: Of the best detections so far: on the images, and then on each resample of them.
        notes: A sentence on each step that was tried.
    """

    def __init__(self, baseline: LabelledBoxes) -> None:
        self.weights = resamples(len(baseline), _RESAMPLES)
        self.mean_aps = self._measure(baseline)
        self.notes: list[str] = []

    def choose(self, step: str, options: Mapping[str, LabelledBoxes], tie: float = 0) -> str | None:
        """Return the name of the best option for a step, or None if none gains enough.

        Of the options whose mAP is within ``tie`` of the highest, the last one is the best.
        """
        results = {name: self._measure(detections) for name, detections in options.items()}
        highest = max(mean_aps[0] for mean_aps in results.values())
        *_, best = (name for name, mean_aps in results.items() if mean_aps[0] >= highest - tie)
        gains = results[best] - self.mean_aps
        if helps := gains[0] >= max(_MIN_GAIN, gains[1:].std()):
            self.mean_aps = results[best]
        verdict = f"kept, with {best}" if helps else "left out, as that is not a clear gain"
        self.notes.append(f"{step}: {100 * gains[0]:+.2f} mAP; {verdict}.")
        return best if helps else None

    def choose_learnt_score(
        self, options: Mapping[str, LabelledBoxes], old_scores: Tensor
    ) -> tuple[str | None, Ranking]:
        """Try a learnt score on each set of detections. The first set is the current one.

        Args:
            options: Detections from stricter and then looser suppression, by name.
            old_scores: The detector's scores before the upgrade, whose distribution is kept.

        Returns:
            The best option and its ranking with a learnt score; or None and the first option's
            ranking without one.
        """
        first, *others = options
        rankings = {first: (plain := fit_ranker(Examples.of(options[first])))}
        true_positives = plain.examples.hits[:, 0].sum()
        if len(options[first]) < _MIN_IMAGES or true_positives < _MIN_TRUE_POSITIVES:
            needs = f"{_MIN_IMAGES} images with {_MIN_TRUE_POSITIVES} true positives"
            self.notes.append(f"Learnt score: left out. It needs {needs}.")
            return None, plain
        rankings |= {name: fit_ranker(Examples.of(options[name])) for name in others}
        rankings = {name: each.with_learnt_score(old_scores) for name, each in rankings.items()}
        rescored = {name: options[name].with_boxes(rankings[name].detections()) for name in options}
        # On new images, the looser suppression tends to gain a little more than it does here.
        best = self.choose("Learnt score", rescored, tie=_MIN_GAIN)
        return best, rankings[best] if best else plain

    def _measure(self, detections: LabelledBoxes) -> np.ndarray:
        return np.nan_to_num(average_precision(detections.match(), self.weights).mean(axis=1))
