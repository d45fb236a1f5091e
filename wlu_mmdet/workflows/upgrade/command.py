"""The steps of ``wlu upgrade``, in order."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config, ConfigDict

from ...models.detector import BRANCH_FIELDS
from ...postprocess.intervals import Coverage
from ...postprocess.pipeline import without_steps_that_need
from ..common.configs import copy_config
from ..common.conformal import fit_calibration
from ..common.datasets import labelled_images, require_unseen, split_off
from ..common.models import load_detector, plugin_config, require_free_model, save_model
from ..common.outputs import run_model
from .branch import collect, fit_branch
from .result import UpgradeResult, before_and_after, milliseconds
from .steps import choose_steps

MAX_IMAGES = 3000


def upgrade(
    cfg: Config,
    checkpoint: Path,
    out: Path,
    coverage: Coverage = Coverage(),  # noqa: B008  (it is frozen)
    max_images: int = MAX_IMAGES,
    overwrite: bool = False,
) -> UpgradeResult:
    """Write ``config.py`` and ``model.pth`` into ``out``. The detector's weights do not change."""
    require_free_model(out, overwrite)
    given, cfg = copy_config(cfg), plugin_config(cfg)
    if cfg.model.pop("variance_branch", None):
        cfg.model.test_cfg = without_steps_that_need(cfg.model.test_cfg, BRANCH_FIELDS)
    original = cfg.model.test_cfg.to_dict()
    training, validation = labelled_images(cfg, "train"), labelled_images(cfg, "val")
    set_aside = labelled_images(cfg, "calib") if cfg.get("calib_dataloader") else None
    if set_aside:
        require_unseen(cfg, set_aside)
    model = load_detector(cfg, checkpoint)

    shares = (0.25,) if set_aside else (0.25, 0.2)
    tuning_rows, *held_out_rows, fit_rows = split_off(len(training), *shares, at_most=max_images)
    notes = []
    if len(training) > max_images:
        notes.append(f"Sampled {max_images:,} of the {len(training):,} training images.")
    examples, classes = collect(model, cfg, training, fit_rows), model.bbox_head.num_classes
    model.variance_branch = fit_branch(examples, classes).to(model.data_preprocessor.device)
    cfg.model.variance_branch = dict(
        type="VarianceBranch", in_channels=examples.channels, num_classes=classes
    )
    del examples

    tuning = run_model(model, cfg, training, "Tuning split", tuning_rows)
    test_cfg = choose_steps(tuning, dict(original, intervals=dict(vars(coverage))), notes)
    if set_aside:
        held_out = run_model(
            model, cfg, set_aside, "Calibrating", *split_off(len(set_aside), at_most=max_images)
        )
    else:
        held_out = run_model(model, cfg, training, "Calibrating", *held_out_rows)
    calibration = fit_calibration(tuning, held_out, test_cfg)

    (rows,) = split_off(len(validation), at_most=2 * max_images)
    if len(rows) < len(validation):
        notes.append(f"Sampled {len(rows):,} of the {len(validation):,} validation images.")
    checked = outputs = run_model(model, cfg, validation, "Validating", rows)
    if not set_aside and _falls_short(outputs.interval_quality(test_cfg, calibration)):
        held_out, checked = map(outputs.subset, split_off(len(outputs), 0.5))
        calibration = fit_calibration(tuning, held_out, test_cfg)
        notes.append(
            "Intervals from the training images were too narrow, as they are when the detector "
            "has trained on those. So half of the validation images set their width, and coverage "
            "is measured on the other half. A calib_dataloader of unseen images avoids this."
        )

    model.test_cfg = cfg.model.test_cfg = ConfigDict(test_cfg)
    model.certify(calibration, cfg)
    save_model(model, cfg, training.metainfo["classes"], out)
    times = milliseconds(given, model, validation)
    return before_and_after(notes, outputs, checked, original, test_cfg, calibration, times)


def _falls_short(quality: Mapping[str, Any]) -> bool:
    """Whether coverage is below the level by over a point, and by more than chance explains."""
    level, boxes = quality["level"], quality["boxes"]["all"]
    if boxes < 4 * Coverage(level).boxes_needed:
        return False
    trials = boxes if quality["joint"] else 3 * boxes  # a box's edges are not quite independent
    chance = 2 * (level * (1 - level) / trials) ** 0.5
    return level - quality["methods"]["ours"]["coverage"]["all"] > max(0.01, chance)
