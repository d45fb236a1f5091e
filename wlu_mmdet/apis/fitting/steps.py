"""Choose the steps of an upgrade, and fit its calibration, on images the detector never saw."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ...core.calibration import LearntCalibration
from ...core.calibration.fit import Ranking, fit_calibration, fit_ranker, score_map
from ...core.calibration.learnt import mapped
from ...core.matching import match
from ...core.precision import average_precision, resamples
from ...engine.running import Outputs
from ...postprocess import BoxTable, PostProcessor
from ...postprocess.keys import flattened
from ...postprocess.pipeline import fusing, with_keys
from ...postprocess.rescore import relative_stds

_MIN_GAIN = 0.0005  # of mAP. A step must also gain more than its standard error.
_MIN_BRANCH_GAIN = 0.002  # for the time that the variance branch takes
_MIN_IMAGES, _MIN_HITS = 50, 200  # for a learnt score
_LOOSE_IOU = 0.75  # a learnt score can demote duplicates, so suppression may leave more of them


@dataclass
class Fitted:
    test_cfg: dict[str, Any]
    calibration: LearntCalibration
    spread: float  # the standard deviation of its coverage
    uses_branch: bool
    notes: list[str]


@dataclass
class Search:
    """Adds one step after another, each with its best choice, if that helps."""

    outputs: Outputs
    test_cfg: dict[str, Any]
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.weights = resamples(len(self.outputs))[:41]
        self.mean_aps = self.measure(self.outputs.table(self.test_cfg))

    def measure(self, detections: BoxTable) -> np.ndarray:
        """Return mAP on the images, and then on each resample of them."""
        matches = match(self.outputs.columns(detections), self.outputs.objects)
        return np.nan_to_num(average_precision(matches, self.weights).mean(axis=1))

    def best_of(self, name: str, results: dict[str, np.ndarray]) -> str | None:
        """Move on to the best of some measured choices if it helps, and return its name."""
        choice = max(results, key=lambda each: results[each][0])
        gains = results[choice] - self.mean_aps
        helps = gains[0] >= max(_MIN_GAIN, gains[1:].std())
        verdict = f"kept, with {choice}" if helps else "left out"
        self.notes.append(f"{name}: {100 * gains[0]:+.2f} mAP; {verdict}.")
        if helps:
            self.mean_aps = results[choice]
        return choice if helps else None

    def attempt(self, name: str, key: str, *choices: Any) -> None:
        options = {f"{key}={each}": with_keys(self.test_cfg, **{key: each}) for each in choices}
        results = {text: self.measure(self.outputs.table(cfg)) for text, cfg in options.items()}
        if choice := self.best_of(name, results):
            self.test_cfg = options[choice]

    def try_fusion(self) -> None:
        if "nms" in self.outputs.skip:
            self.notes.append("Fusion: left out, as this detector shows no boxes before NMS.")
            return
        self.attempt("Fusion", "nms", fusing(self.test_cfg))
        if PostProcessor(self.test_cfg).fuses:
            nms = flattened(self.test_cfg)["nms"]
            own = nms.get("iou_threshold", 0.45)
            nearby = [round(min(max(own + step, 0), 1), 3) for step in (-0.1, 0.1)]
            self.attempt("Group size", "nms", *(dict(nms, iou_threshold=each) for each in nearby))

    def try_branch(self) -> bool:
        """Try the steps that read the variance branch, and return whether it is worth having."""
        test_cfg, mean_aps = self.test_cfg, self.mean_aps
        self.attempt("Fusion by variance", "nms", fusing(test_cfg, "VarianceMNMS"))
        self.attempt("Edge correction", "correct_edges", True)
        stds = relative_stds(self.outputs.likely_objects(self.test_cfg))
        rescore = dict(type="EdgeScore", neutral=round(stds.nanmedian().nan_to_num().item(), 3))
        self.attempt("Rescoring", "rescore", *(dict(rescore, strength=each) for each in (4, 12)))
        if self.mean_aps[0] - mean_aps[0] >= _MIN_BRANCH_GAIN:
            return True
        self.test_cfg, self.mean_aps = test_cfg, mean_aps
        self.notes.append("The variance branch gains too little, so it and its steps are left out.")
        return False

    def try_learnt_score(self, before: BoxTable, loosen: bool) -> tuple[Ranking, Any]:
        """Return the ranking to calibrate with, and the knots of its score map if that helps."""
        ranking = fit_ranker(self.outputs.examples(self.test_cfg))
        if len(self.outputs) < _MIN_IMAGES or ranking.examples.hits[:, 0].sum() < _MIN_HITS:
            needs = f"{_MIN_IMAGES} images with {_MIN_HITS} objects that the detector finds"
            self.notes.append(f"Learnt score: left out. It needs {needs}.")
            return ranking, None
        options = {"the same suppression": (self.test_cfg, ranking)}
        if loosen and (steps := PostProcessor(self.test_cfg, skip=self.outputs.skip)).fuses:
            nms = dict(flattened(self.test_cfg)["nms"], iou_threshold=_LOOSE_IOU)
            if steps.suppress and steps.suppress.iou_threshold < _LOOSE_IOU:
                loose = with_keys(self.test_cfg, nms=nms)
                options[f"nms={nms}"] = (loose, fit_ranker(self.outputs.examples(loose)))
        knots, results = {}, {}
        for name, (_, each) in options.items():
            knots[name] = score_map(each.qualities, before.scores)
            scores = mapped(each.qualities, knots[name])
            results[name] = self.measure(each.examples.detections.replace(scores=scores))
        if choice := self.best_of("Learnt score", results):
            self.test_cfg, ranking = options[choice]
        return ranking, knots[choice] if choice else None


def fit_upgrade(outputs: Outputs, test_cfg: dict[str, Any], before: BoxTable) -> Fitted:
    """``before`` are the detector's own detections, whose scores set what a threshold means."""
    search = Search(outputs, test_cfg)
    search.try_fusion()
    uses_branch = outputs.candidates.shifts is not None and search.try_branch()
    if not uses_branch:
        search.outputs = replace(outputs, candidates=outputs.without_branch())
    ranking, knots = search.try_learnt_score(before, loosen=True)
    calibration, spread = fit_calibration(ranking, PostProcessor(test_cfg).coverage, knots)
    return Fitted(search.test_cfg, calibration, spread, uses_branch, search.notes)
