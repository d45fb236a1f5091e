"""Decide which steps of an upgrade to keep, by their gain in mAP on the calibration scenes."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from ..bootstrap import Bootstrap
from ..labelled import LabelledBoxes
from ..precision import average_precision
from ..scenes import MIN_SCENES
from .examples import Examples
from .ranking import Ranking, fit_ranker

_MIN_GAIN = 0.0005  # of mAP, out of 1. A step must also gain 0.5 to 1.5 standard errors.
_RESAMPLES = 40  # for that standard error
_MIN_IMAGES, _MIN_TRUE_POSITIVES = 50, 200  # for the learnt steps


class StepSelector:
    """Greedy forward selection: each step is compared with the best detections so far.

    Args:
        baseline: The detections before any step.

    Attributes:
        mean_aps: Of the best detections so far: on the images, and then on each resample of them.
        notes: A sentence on each step that was tried.
    """

    def __init__(self, baseline: LabelledBoxes) -> None:
        self.bootstrap = Bootstrap(baseline.scenes, _RESAMPLES)
        self.object_images = baseline.objects.images[~baseline.objects.crowd]
        self.mean_aps = self._measure(baseline)
        self.notes: list[str] = []

    def choose(self, step: str, options: Mapping[str, LabelledBoxes], tie: float = 0) -> str | None:
        """Return the name of the best option for a step, or None if none gains enough.

        Of the options whose mAP is within ``tie`` of the highest, the last one is the best.
        """
        results = {name: self._measure(detections) for name, detections in options.items()}
        highest = max(mean_aps[0] for mean_aps in results.values())
        *_, best = (name for name, mean_aps in results.items() if mean_aps[0] >= highest - tie)
        gain = self.bootstrap.estimate(results[best] - self.mean_aps, self.object_images)
        if np.isnan(gain["standard_error"]):
            self.notes.append(f"{step}: left out. Judging it needs objects in {MIN_SCENES} scenes.")
            return None
        # What is learnt from few scenes can lose much on others, so it needs more evidence.
        errors = np.clip((150 / self.bootstrap.scenes.total) ** 0.5, 0.5, 1.5)
        if helps := gain["value"] >= max(_MIN_GAIN, errors * gain["standard_error"]):
            self.mean_aps = results[best]
        verdict = f"kept, with {best}" if helps else "left out, as that is not a clear gain"
        self.notes.append(f"{step}: {100 * gain['value']:+.2f} mAP; {verdict}.")
        return best if helps else None

    def choose_learnt_steps(
        self, options: Mapping[str, LabelledBoxes], old_scores: Tensor
    ) -> tuple[str, Ranking]:
        """Try edge correction, and then a learnt score on each set of detections.

        Args:
            options: The current detections, and then any from looser suppression, by name.
            old_scores: The detector's scores before the upgrade, whose distribution is kept.

        Returns:
            The name of the best option, and its ranking with the steps that were kept.
        """
        first, *others = options
        examples = Examples.of(options[first])
        if len(options[first]) < _MIN_IMAGES or examples.hits[:, 0].sum() < _MIN_TRUE_POSITIVES:
            needs = f"{_MIN_IMAGES} images with {_MIN_TRUE_POSITIVES} true positives"
            self.notes.append(f"Edge correction and learnt score: left out. They need {needs}.")
            return first, fit_ranker(examples)
        corrected = examples.corrected()
        corrects = self.choose("Edge correction", {"a learnt shift": corrected.labelled})
        plain = fit_ranker(corrected if corrects else examples)
        rankings = {first: plain.with_learnt_score(old_scores)}
        for name in others:
            examples = Examples.of(options[name])
            ranking = fit_ranker(examples.corrected() if corrects else examples)
            rankings[name] = ranking.with_learnt_score(old_scores)
        rescored = {name: ranking.examples.labelled for name, ranking in rankings.items()}
        # On new images, the looser suppression tends to gain a little more than it does here.
        best = self.choose("Learnt score", rescored, tie=_MIN_GAIN)
        return (best, rankings[best]) if best else (first, plain)

    def _measure(self, detections: LabelledBoxes) -> np.ndarray:
        return average_precision(detections.match(), self.bootstrap.weights).mean(axis=1)
