"""Calibrate or upgrade an MMDetection checkpoint, and store it with its calibrator."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from mmengine.dataset import BaseDataset

from ...core.calibration.calibrator import Calibrator
from ...core.calibration.examples import Examples
from ...core.calibration.ranking import fit_ranker
from ...core.coverage import Coverage
from ...core.labelled import LabelledBoxes
from ...core.scenes import MIN_SCENES
from ...engine.configs.text import python_literal
from ...engine.data import (
    labelled_images,
    notes_on,
    share_a_scene,
    shared_images,
    training_datasets,
)
from ...engine.running import earliest_source, first_batches, network_for, run_on_dataset
from ...engine.timing import milliseconds_per_image
from ...models.plan import Plan
from ...models.sources import Source
from ...models.upgrades import baseline_config, baseline_plan, record_upgrade
from ...models.validity import embed_calibrator
from ..eval_config import load_with_data
from ..inputs import Inputs
from ..loading import require_free_model, save_model
from .result import CROSS_VALIDATED, Comparison, FitResult, sample_images
from .steps import Search, fit_upgrade, with_best_delta


class _Fit:
    """A loaded detector, its calibration images, and the notes for the report."""

    def __init__(self, inputs: Inputs, max_images: int) -> None:
        self.model, self.notes = load_with_data(inputs)
        self.has_own_split = bool(self.model.cfg.get("calib_dataloader"))
        self.images = labelled_images(self.model.cfg, "calib" if self.has_own_split else "val")
        self.scenes = inputs.scenes
        self._check_overlap(training_datasets(self.model.cfg))
        self.rows, note = sample_images(len(self.images), max_images, self.images.ann_file)
        self.network = network_for(self.model, inputs.engine, self.images, len(self.rows))
        self.notes += [*notes_on(self.images), self.network.note, note]
        if not self.has_own_split:
            self.notes.append("These are the validation images, so test the result on others.")

    def _check_overlap(self, training: list[BaseDataset]) -> None:
        if seen := shared_images(self.images, training):
            raise ValueError(
                f"{len(seen)} calibration images, such as {seen[0]}, are training images too. "
                "Intervals from those would be too narrow."
            )
        if count := share_a_scene(self.images, training, self.scenes).sum():
            self.notes.append(
                f"{count:,} of {len(self.images):,} calibration images share a scene with training "
                "images. On new scenes, the intervals may be too narrow and the gain smaller."
            )

    def run(self, plan: Plan) -> LabelledBoxes:
        return run_on_dataset(
            self.network, self.images, "Calibrating", self.rows, plan, self.scenes
        )

    def validation_rows(self, validation: BaseDataset, at_most: int) -> list[int]:
        """Return a sample of the validation images whose scenes the fit does not see."""
        unseen = np.flatnonzero(~share_a_scene(validation, [self.images], self.scenes))
        return unseen[sample_images(len(unseen), at_most, "")[0]].tolist()

    def earliest_source(self, plan: Plan) -> Source:
        probes = first_batches(self.network, self.images)
        return earliest_source(self.network.current()[0], plan, probes)

    def save(self, plan: Plan, out: Path, comparison: Comparison | None = None) -> FitResult:
        """Write the config as it was before any upgrade, and the weights with the calibrator."""
        assert plan.calibrator
        cfg, state = baseline_config(self.model), self.model.state_dict()
        for name in [name for name in state if name.startswith("variance_branch.")]:
            del state[name]
        if branch := getattr(plan.source, "branch", None):  # of a model that 0.2.0 upgraded
            cfg.model.variance_branch = branch.settings()
            state.update(branch.state_dict(prefix="variance_branch."))
        plan.calibrator.settings = record_upgrade(self.model, plan, cfg, state)
        state.update(embed_calibrator(plan.calibrator))
        steps = python_literal(plan.calibrator.settings["steps"])
        comment = f"# While its calibration holds, model.pth adds to model.test_cfg: {steps}\n"
        save_model(state, cfg, self.images.metainfo["classes"], out, comment)
        files = [out / "config.py", out / "model.pth"]
        notes = self.notes + plan.calibrator.notes
        return FitResult(files, plan.calibrator, notes, comparison).with_summary()


def calibrate_detector(
    inputs: Inputs, out: Path, coverage: Coverage, max_images: int, overwrite: bool
) -> FitResult:
    """Do :func:`wlu_mmdet.calibrate` for a checkpoint. The steps of an earlier upgrade are kept."""
    require_free_model(out, overwrite)
    fit = _Fit(inputs, max_images)
    model, earlier = fit.model, fit.model.wlu_plan()
    post = earlier.post.replace(max_per_img=model.post.max_per_img)
    plan = Plan.of(model, post, earlier.source).clipped()
    if earlier.calibrator and earlier.calibrator.model.upgrades:
        candidates = fit.run(plan)
        (old := earlier.finish(candidates)).refuse_pre_labels()
        old_scores = old.boxes.scores  # users have thresholds for these
        plan = Search(model, candidates, plan).calibrated(coverage, old_scores, loosen=False)
        assert plan.calibrator
        if plan.calibrator.model.rescores or not earlier.calibrator.model.rescores:
            return fit.save(plan, out)
        fit.notes += plan.calibrator.notes[1:-1]
        fit.notes.append(
            "The upgrade's other steps were chosen for that score, so they are off too."
        )
        plan = baseline_plan(model).clipped()
    elif plan.post.fuses and not earlier.calibrator:
        fit.earliest_source(plan)  # raises if the detector changes the fused boxes

    candidates = fit.run(plan)
    plan.finish(candidates).refuse_pre_labels()
    plan = with_best_delta(plan, candidates, fit.notes)
    ranking = fit_ranker(Examples.of(plan.finish(candidates)))
    calibrator = Calibrator(**vars(coverage)).fit_ranking(ranking)
    return fit.save(replace(plan, calibrator=calibrator), out)


def upgrade_detector(
    inputs: Inputs, out: Path, coverage: Coverage, max_images: int, overwrite: bool, flip: bool
) -> FitResult:
    """Do :func:`wlu_mmdet.upgrade` for a checkpoint. An earlier upgrade is replaced."""
    require_free_model(out, overwrite)
    fit = _Fit(inputs, max_images)
    model, baseline = fit.model, baseline_plan(fit.model)
    validation = labelled_images(model.cfg, "val") if fit.has_own_split else None
    before = Plan.of(model, baseline.post, fit.earliest_source(baseline))
    start = Plan.of(
        model, before.post.replace(flip=flip or before.post.flip), before.source
    ).clipped()

    def run(
        images: BaseDataset, title: str, rows: list[int]
    ) -> tuple[LabelledBoxes, LabelledBoxes]:
        """Return the detections before the upgrade, and the candidates for it."""
        candidates = plain = run_on_dataset(fit.network, images, title, rows, start, fit.scenes)
        if start.post.flip != before.post.flip:
            plain = run_on_dataset(fit.network, images, title, rows, before, fit.scenes)
        return before.finish(plain), candidates

    old, candidates = run(fit.images, "Calibrating", fit.rows)
    old.refuse_pre_labels()
    plan = fit_upgrade(model, candidates, start, coverage, old.boxes.scores)
    assert plan.calibrator and plan.calibrator.held_out
    comparison = None
    if validation and len(rows := fit.validation_rows(validation, 2 * max_images)) >= MIN_SCENES:
        plain, candidates = run(validation, "Validating", rows)
        title = f"On {len(rows):,} validation images, of {plain.scenes.total:,} other scenes"
        comparison = Comparison.of(title, plain, plan.finish(candidates), plan.calibrator)
    if not (comparison and comparison.gains):
        comparison = Comparison.of(CROSS_VALIDATED, old, plan.calibrator.held_out, plan.calibrator)
    models = [(model, baseline), (model, plan)]
    comparison.milliseconds = milliseconds_per_image(models, fit.images, len(fit.rows) / 300)
    return fit.save(plan, out, comparison)
