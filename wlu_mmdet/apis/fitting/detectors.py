"""Calibrate or upgrade an MMDetection checkpoint, and store it with its calibrator."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ...core.calibration.calibrator import Calibrator
from ...core.calibration.examples import Examples
from ...core.calibration.ranking import fit_ranker
from ...core.coverage import Coverage
from ...core.labelled import LabelledBoxes
from ...core.scenes import MIN_SCENES
from ...engine.data import labelled_images
from ...engine.tiling import tile_size
from ...engine.timing import milliseconds_per_image
from ...models.plan import Plan
from ...models.upgrades import baseline_plan
from ..inputs import Inputs
from ..loading import require_free_model
from .job import Fit
from .large_images import try_tiles
from .result import CROSS_VALIDATED, Comparison, FitResult
from .steps import Search, fit_upgrade, with_best_delta


def calibrate_detector(
    inputs: Inputs, out: Path, coverage: Coverage, max_images: int, overwrite: bool
) -> FitResult:
    """Do :func:`wlu_mmdet.calibrate` for a checkpoint. The steps of an earlier upgrade are kept."""
    require_free_model(out, overwrite)
    fit = Fit(inputs, max_images)
    model, earlier = fit.model, fit.model.wlu_plan()
    fit.prepare(tile_size(inputs.tile, earlier.calibrator))
    post = earlier.post.replace(max_per_img=model.post.max_per_img)
    plan = Plan.of(model, post, earlier.source).clipped()
    if earlier.calibrator and earlier.calibrator.model.upgrades:
        candidates = fit.run(plan)
        fit.check(earlier, candidates)
        old_scores = earlier.finish(candidates).boxes.scores  # users have thresholds for these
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
    fit.check(plan, candidates)
    plan = with_best_delta(plan, candidates, fit.notes)
    ranking = fit_ranker(Examples.of(plan.finish(candidates)))
    calibrator = Calibrator(**vars(coverage)).fit_ranking(ranking)
    return fit.save(replace(plan, calibrator=calibrator), out)


def upgrade_detector(
    inputs: Inputs, out: Path, coverage: Coverage, max_images: int, overwrite: bool, flip: bool
) -> FitResult:
    """Do :func:`wlu_mmdet.upgrade` for a checkpoint. An earlier upgrade is replaced."""
    require_free_model(out, overwrite)
    fit = Fit(inputs, max_images)
    model, baseline = fit.model, baseline_plan(fit.model)
    validation = labelled_images(model.cfg, "val") if fit.has_own_split else None
    before = Plan.of(model, baseline.post, fit.earliest_source(baseline))
    start = Plan.of(
        model, before.post.replace(flip=flip or before.post.flip), before.source
    ).clipped()

    def detect(rows: list[int], tile: int) -> LabelledBoxes:
        return before.on_whole_images(
            fit.run(before, rows=rows, tile=tile, title="Trying tiles" * bool(tile))
        )

    def run(**data: Any) -> tuple[LabelledBoxes, LabelledBoxes]:
        """Return the detections before the upgrade, on whole images, and the candidates for it."""
        candidates = plain = fit.run(start, **data)
        if start.post.flip != before.post.flip or fit.network is not fit.exact or chose_tiles:
            tile = 0 if chose_tiles else fit.tile
            plain = fit.run(before, **data, network=fit.exact, tile=tile)
        return before.on_whole_images(plain), candidates

    chose_tiles = inputs.tile is None and try_tiles(fit.images, fit.rows, detect, fit.notes)
    fit.prepare(chose_tiles or tile_size(inputs.tile, None))
    old, candidates = run()
    old.refuse_pre_labels()
    fit.check(start, candidates)
    old_scores = (before.finish(candidates) if fit.tile else old).boxes.scores
    plan = fit_upgrade(model, candidates, start, coverage, old_scores)
    assert plan.calibrator and plan.calibrator.held_out
    comparison = None
    if validation and len(rows := fit.validation_rows(validation, 2 * max_images)) >= MIN_SCENES:
        plain, candidates = run(dataset=validation, rows=rows, title="Validating")
        title = f"On {len(rows):,} validation images, of {plain.scenes.total:,} other scenes"
        comparison = Comparison.of(title, plain, plan.on_whole_images(candidates), plan.calibrator)
    if not (comparison and comparison.gains):
        comparison = Comparison.of(CROSS_VALIDATED, old, plan.calibrator.held_out, plan.calibrator)
    if not fit.tile and fit.network is fit.exact:  # else the steps are the least of the change
        models = [(model, baseline), (model, plan)]
        comparison.milliseconds = milliseconds_per_image(models, fit.images, len(fit.rows) / 300)
    return fit.save(plan, out, comparison)
