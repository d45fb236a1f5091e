"""``wlu calibrate``: give a model probabilities, and intervals with a stated coverage."""

from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dataset import BaseDataset

from ...core.calibration import LearntCalibration
from ...core.calibration.fit import fit_calibration, fit_ranker
from ...core.coverage import Coverage
from ...engine.data import labelled_images, require_unseen, split_off
from ...engine.running import Outputs, run_model
from ...postprocess.keys import flattened
from ...postprocess.pipeline import with_keys
from ...postprocess.rescore import DELTAS
from ..loading import load_detector, plugin_config, require_free_model, save_model
from .steps import Search

MAX_IMAGES = 3000  # more would not move a quantile that matters


def calibrate(
    cfg: Config,
    checkpoint: str | Path,
    out: Path,
    coverage: Coverage = Coverage(),  # noqa: B008  (it is frozen)
    overwrite: bool = False,
) -> str:
    """Write ``config.py`` and ``model.pth`` into ``out``, and return a report."""
    require_free_model(out, overwrite)
    cfg = plugin_config(cfg)
    images, rows, notes = unseen_images(cfg, MAX_IMAGES)
    model: Any = load_detector(cfg, checkpoint)
    if model.variance_branch and not model.fitted_branch():
        raise ValueError("Training outdated this model's variance branch. Run `wlu upgrade`.")
    outputs = run_model(model, cfg, images, "Calibrating", rows)

    test_cfg, knots = with_keys(cfg.model.test_cfg, intervals=dict(vars(coverage))), None
    earlier = model.stored_calibration and model.stored_calibration.calibration
    if isinstance(earlier, LearntCalibration) and earlier.score_map.numel():
        # Its suppression was chosen for a learnt score, and its users' thresholds for that one.
        search, before = Search(outputs, test_cfg, notes), model.wlu_plan().steps.calibration
        scores = outputs.table(cfg.model.test_cfg, before)
        ranking, knots = search.try_learnt_score(scores, loosen=False)
    else:
        test_cfg = _with_best_delta(outputs, test_cfg, notes)
        ranking = fit_ranker(outputs.examples(test_cfg))
    calibration, spread = fit_calibration(ranking, coverage, knots)
    cfg.model.test_cfg = test_cfg
    model.adopt_calibration(calibration, cfg)
    save_model(model, cfg, images.metainfo["classes"], out)
    return "\n".join([*notes, what_to_expect(calibration, coverage, spread)])


def unseen_images(cfg: Config, at_most: int) -> tuple[BaseDataset, list[int], list[str]]:
    """Return the calibration images or else the validation ones, the rows to use, and a note."""
    images = labelled_images(cfg, "calib" if cfg.get("calib_dataloader") else "val")
    require_unseen(cfg, images)
    (rows,) = split_off(len(images), at_most=at_most)
    sample = f"a sample of {len(rows):,} of the" if len(rows) < len(images) else "the"
    notes = [f"Fitted on {sample} {len(images):,} images of {images.ann_file}."]
    if not cfg.get("calib_dataloader"):
        notes.append("These are the validation images, so test the result on others.")
    return images, rows, notes


def what_to_expect(calibration: LearntCalibration, coverage: Coverage, spread: float) -> str:
    boxes, images = len(calibration.errors), int(calibration.images)
    centre = (coverage.rank(boxes, images) + 1) / (boxes + 1)
    low, high = max(centre - 2 * spread, 0), min(centre + 2 * spread, 1)
    return (
        f"The intervals rest on {boxes:,} matched boxes in {images:,} images. On data like these, "
        f"expect them to cover {low:.1%} to {high:.1%}."
    )


def _with_best_delta(outputs: Outputs, test_cfg: dict, notes: list[str]) -> dict[str, Any]:
    rescore = flattened(test_cfg).get("rescore")
    if not rescore or rescore["type"] != "UncertaintyScore" or "rescore" in outputs.skip:
        return test_cfg
    # mAP is blind to a delta that sinks every score, but users' thresholds are not. So it may
    # halve the scores of a tenth of the likely objects at most.
    products = outputs.likely_objects(test_cfg).require("variances").prod(dim=1)
    deltas = [delta for delta in DELTAS[::-1] if (products > delta).sum() <= len(products) / 10]
    options = {d: with_keys(test_cfg, rescore=dict(rescore, delta=d)) for d in deltas or [1.0]}
    delta = max(options, key=lambda d: outputs.mean_ap(options[d]))  # the mildest wins ties
    notes.append(f"Chose delta = {delta:g}.")
    return options[delta]
