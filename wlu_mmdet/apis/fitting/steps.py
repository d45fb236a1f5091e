"""Choose a detector's post-processing steps, on its candidates for images that it never saw."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from ...core.calibration.calibrator import Calibrator
from ...core.calibration.selection import StepSelector
from ...core.coverage import Coverage
from ...core.labelled import LabelledBoxes
from ...models.plan import Plan
from ...models.upgrades import LOOSE_IOU
from ...postprocess.pipeline import PostProcessor
from ...postprocess.rescore import DELTAS, UncertaintyScore


class Search:
    """Adds one step after another to ``plan``, each with its best option, if that raises mAP."""

    def __init__(self, detector: Any, candidates: LabelledBoxes, plan: Plan) -> None:
        self.detector, self.candidates, self.plan = detector, candidates, plan
        self.selector = StepSelector(plan.finish(candidates))

    def attempt(self, step: str, *options: PostProcessor) -> None:
        """Go on with the best of these post-processors, if it is better than the current one."""
        plans = {self._describe(post): self._plan_with(post) for post in options}
        finished = {name: plan.finish(self.candidates) for name, plan in plans.items()}
        if choice := self.selector.choose(step, finished):
            self.plan = plans[choice]

    def try_fusion(self) -> None:
        """Try M-NMS, and then a higher and a lower IoU threshold for it."""
        if "nms" in self.plan.source.skip:
            self.selector.notes.append("Fusion: left out. This detector gives no boxes before NMS.")
            return
        self.attempt("Fusion", self.plan.post.with_nms("MNMS"))
        if self.plan.post.fuses:
            nearby = (min(max(self._threshold() + step, 0), 1) for step in (-0.1, 0.1))
            self.attempt("IoU threshold", *map(self._with_threshold, nearby))

    def calibrated(self, coverage: Coverage, old_scores: Tensor, loosen: bool) -> Plan:
        """Try edge correction and a learnt score, and return the final plan with its calibrator.

        Args:
            old_scores: The detector's scores before the upgrade, whose distribution is kept.
            loosen: Also try the learnt score with a higher IoU threshold.
        """
        plans = {"the same NMS": self.plan}
        if loosen and self.plan.post.fuses and self._threshold() < LOOSE_IOU:
            loose = self._with_threshold(LOOSE_IOU)
            plans[self._describe(loose)] = self._plan_with(loose)
        finished = {name: plan.finish(self.candidates) for name, plan in plans.items()}
        choice, ranking = self.selector.choose_learnt_steps(finished, old_scores)
        calibrator = Calibrator(**vars(coverage)).fit_ranking(ranking, self.selector.notes)
        return replace(plans[choice], calibrator=calibrator)

    def _plan_with(self, post: PostProcessor) -> Plan:
        return Plan.of(self.detector, post, self.plan.source).clipped()

    def _describe(self, post: PostProcessor) -> str:
        changes = post.changes_from(self.plan.post).items()
        return ", ".join(f"{key}={value}" for key, value in changes) or "no change"

    def _threshold(self) -> float:
        return self.plan.post.suppressor.iou_threshold  # type: ignore[union-attr]

    def _with_threshold(self, threshold: float) -> PostProcessor:
        nms = dict(self.plan.post.nms or {}, iou_threshold=round(threshold, 3))
        return self.plan.post.replace(nms=nms)


def fit_upgrade(
    detector: Any, candidates: LabelledBoxes, plan: Plan, coverage: Coverage, old_scores: Tensor
) -> Plan:
    """Try every step in turn, starting from ``plan``. Return the final plan with its calibrator."""
    search = Search(detector, candidates, plan)
    search.try_fusion()
    return search.calibrated(coverage, old_scores, loosen=True)


def with_best_delta(plan: Plan, candidates: LabelledBoxes, notes: list[str]) -> Plan:
    """Return the plan with the best delta for its ``UncertaintyScore``, if it has one.

    mAP does not notice a delta that lowers every score, but a user's threshold does. So a delta
    may halve the scores of at most a tenth of the likely objects.
    """
    if type(plan.post.rescorer) is not UncertaintyScore:
        return plan

    def with_delta(delta: float) -> Plan:
        return replace(
            plan, post=plan.post.replace(rescore=dict(plan.post.rescore or {}, delta=delta))
        )

    boxes = replace(plan, post=plan.post.replace(rescore=None)).finish(candidates).boxes
    likely = boxes[boxes.scores.argsort(descending=True)[: len(candidates.objects)]]
    products = likely.require("variances").prod(dim=1)
    deltas = [delta for delta in DELTAS[::-1] if (products > delta).sum() <= len(products) / 10]
    # The deltas descend, so the mildest one wins a tie.
    best = max(deltas or [1.0], key=lambda delta: with_delta(delta).finish(candidates).mean_ap())
    notes.append(f"Chose delta = {best:g}.")
    return with_delta(best)
