"""The steps of ``wlu upgrade``, in order."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config

from ...calibration.fit import fit_calibration
from ...data.loading import labelled_images, require_unseen, split_off
from ...evaluation.timing import milliseconds_per_image
from ...fitting.branch import collect, fit_branch
from ...fitting.outputs import earliest_source, first_batches, run_model
from ...fitting.steps import choose_steps
from ...models.storage import (
    load_detector,
    plugin_config,
    require_free_model,
    save_model,
    stock_detector,
)
from ...models.variance_branch import BRANCH_COLUMNS
from ...postprocess.coverage import Coverage
from ...postprocess.pipeline import with_keys, without_steps_that_need
from ...settings.files import copy_config
from .result import UpgradeResult, before_and_after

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
        cfg.model.test_cfg = without_steps_that_need(cfg.model.test_cfg, BRANCH_COLUMNS)
    original = cfg.model.test_cfg.to_dict()
    training, validation = labelled_images(cfg, "train"), labelled_images(cfg, "val")
    set_aside = labelled_images(cfg, "calib") if cfg.get("calib_dataloader") else None
    if set_aside:
        require_unseen(cfg, set_aside)
    model: Any = load_detector(cfg, checkpoint)

    shares = (0.25,) if set_aside else (0.25, 0.2)
    tuning_rows, *held_out_rows, fit_rows = split_off(len(training), *shares, at_most=max_images)
    notes = []
    if len(training) > max_images:
        notes.append(f"Sampled {max_images:,} of the {len(training):,} training images.")
    if model.head_decoder:
        examples, classes = (
            collect(model, cfg, training, fit_rows),
            model.head_decoder.head.num_classes,
        )
        model.variance_branch = fit_branch(examples, classes).to(model.data_preprocessor.device)
        cfg.model.variance_branch = dict(
            type="VarianceBranch", in_channels=examples.channels, num_classes=classes
        )
        model.adopt_calibration(None, cfg)
        del examples

    run = partial(
        run_model, model, cfg, source=earliest_source(model, first_batches(model, cfg, training))
    )
    tuning = run(training, "Tuning split", tuning_rows)
    test_cfg = choose_steps(tuning, with_keys(original, intervals=dict(vars(coverage))), notes)
    if set_aside:
        held_out = run(set_aside, "Calibrating", *split_off(len(set_aside), at_most=max_images))
    else:
        held_out = run(training, "Calibrating", *held_out_rows)
    calibration = fit_calibration(tuning.matched(test_cfg), held_out.matched(test_cfg), coverage)

    (rows,) = split_off(len(validation), at_most=2 * max_images)
    if len(rows) < len(validation):
        notes.append(f"Sampled {len(rows):,} of the {len(validation):,} validation images.")
    checked = outputs = run(validation, "Validating", rows)
    if not set_aside and _falls_short(outputs.interval_quality(test_cfg, calibration)):
        held_out, checked = map(outputs.subset, split_off(len(outputs), 0.5))
        calibration = fit_calibration(
            tuning.matched(test_cfg), held_out.matched(test_cfg), coverage
        )
        notes.append(
            "Intervals from the training images were too narrow, as they are when the detector "
            "has trained on those. So half of the validation images set their width, and coverage "
            "is measured on the other half. A calib_dataloader of unseen images avoids this."
        )

    cfg.model.test_cfg = test_cfg
    model.adopt_calibration(calibration, cfg)
    save_model(model, cfg, training.metainfo["classes"], out)
    stock = stock_detector(given, checkpoint, model.data_preprocessor.device)
    layout = torch.channels_last if model.head_decoder else torch.preserve_format  # as ours has
    times = milliseconds_per_image([stock.to(memory_format=layout), model], validation)
    return before_and_after(notes, outputs, checked, original, test_cfg, calibration, times)


def _falls_short(quality: Mapping[str, Any]) -> bool:
    """Whether coverage is below the level by over a point, and by more than chance explains."""
    level, boxes = quality["level"], quality["boxes"]["all"]
    if boxes < 4 * Coverage(level).boxes_needed:
        return False
    trials = boxes if quality["joint"] else 3 * boxes  # a box's edges are not quite independent
    chance = 2 * (level * (1 - level) / trials) ** 0.5
    return level - quality["methods"]["ours"]["coverage"]["all"] > max(0.01, chance)
