"""``wlu upgrade``: give a trained detector tighter boxes and intervals, without training it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdet.registry import MODELS
from mmengine.config import Config, ConfigDict
from mmengine.dataset import BaseDataset, pseudo_collate
from mmengine.model import revert_sync_batchnorm

from ...evaluation.precision import average_precision, resamples, with_interval
from ...models.detector import BRANCH_FIELDS, WLUDetector
from ...postprocess.intervals import Calibration, Coverage
from ...postprocess.pipeline import without_steps_that_need
from ...postprocess.rescore import relative_stds
from ...report.intervals import coverage_table
from ...report.tables import Table, interval, number
from ..common.configs import copy_config
from ..common.conformal import fit_calibration
from ..common.datasets import labelled_images, require_unseen, split_off
from ..common.models import load_detector, plugin_config, require_free_model, save_model
from ..common.outputs import Outputs, run_model
from ..common.timing import median_seconds
from .branch import collect, fit_branch

MAX_IMAGES = 3000
_MIN_GAIN = 0.0005  # of mAP; a smaller one on the tuning split is as likely to be noise


@dataclass
class UpgradeResult:
    """What was done, and what it gave on the validation data. APs are out of 100."""

    notes: list[str]
    before: dict[str, float]
    after: dict[str, float]
    gains: dict[str, dict[str, float]]
    milliseconds: list[float]  # for one image, before and after
    intervals: dict[str, Any]

    def __str__(self) -> str:
        rows = [
            [
                name,
                number(self.before[name], ".2f"),
                number(self.after[name], ".2f"),
                interval(gain, "+.2f"),
            ]
            for name, gain in self.gains.items()
        ]
        before, after = self.milliseconds
        rows.append(["ms per image", f"{before:.2f}", f"{after:.2f}", f"{after / before - 1:+.1%}"])
        accuracy = Table(
            "On the validation data", ["", "Before", "After", "Gain (95% interval)"], rows
        )
        tables = [accuracy, coverage_table(self.intervals)]
        return "\n".join([*self.notes, "", *(table.markdown() for table in tables)])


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
    test_cfg = _choose_steps(tuning, dict(original, intervals=dict(vars(coverage))), notes)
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
    times = _milliseconds(given, model, validation)
    return _result(notes, outputs, checked, original, test_cfg, calibration, times)


def _choose_steps(tuning: Outputs, test_cfg: dict[str, Any], notes: list[str]) -> dict[str, Any]:
    """Add each step in turn, with its best choice, if that helps on the tuning split."""
    mean_ap = tuning.mean_ap(test_cfg)

    def attempt(name: str, key: str, *choices: Any) -> None:
        nonlocal test_cfg, mean_ap
        gains = [tuning.mean_ap(test_cfg | {key: choice}) - mean_ap for choice in choices]
        gain, choice = max(gains), choices[int(np.argmax(gains))]
        verdict = f"kept, with {key}={choice}" if gain >= _MIN_GAIN else "left out"
        notes.append(f"{name}: {100 * gain:+.2f} mAP on the tuning split; {verdict}.")
        if gain >= _MIN_GAIN:
            test_cfg, mean_ap = test_cfg | {key: choice}, mean_ap + gain

    shared = {k: v for k, v in test_cfg["nms"].items() if k in ("iou_threshold", "class_agnostic")}
    attempt("Fusion", "nms", dict(shared, type="MNMS"))
    attempt("Fusion by variance", "nms", dict(shared, type="VarianceMNMS"))
    if test_cfg["nms"].get("type", "nms").endswith("MNMS"):
        own = shared.get("iou_threshold", 0.45)
        nearby = [round(min(max(own + step, 0), 1), 3) for step in (-0.1, 0.05, 0.1)]
        attempt("Group size", "nms", *(dict(test_cfg["nms"], iou_threshold=t) for t in nearby))
    attempt("Edge correction", "correct_edges", True)
    typical = relative_stds(tuning.likely_objects()).nanmedian().nan_to_num().item()
    rescore = dict(type="EdgeScore", neutral=round(typical, 3))
    attempt("Rescoring", "rescore", *(dict(rescore, strength=s) for s in (2, 4, 8, 16)))
    return test_cfg


def _falls_short(quality: Mapping[str, Any]) -> bool:
    """Whether coverage is below the level by over a point, and by more than chance explains."""
    level, boxes = quality["level"], quality["boxes"]["all"]
    if boxes < 4 * Coverage(level).boxes_needed:
        return False
    trials = boxes if quality["joint"] else 3 * boxes  # a box's edges are not quite independent
    chance = 2 * (level * (1 - level) / trials) ** 0.5
    return level - quality["methods"]["ours"]["coverage"]["all"] > max(0.01, chance)


@torch.no_grad()
def _milliseconds(given: Config, upgraded: WLUDetector, images: BaseDataset) -> list[float]:
    """Time the detector that the given config builds, and ours, from input to detections."""
    device = upgraded.data_preprocessor.device
    before = revert_sync_batchnorm(MODELS.build(given.model))
    shapes = {name: value.shape for name, value in before.state_dict().items()}
    state = {k: v for k, v in upgraded.state_dict().items() if shapes.get(k) == v.shape}
    before.load_state_dict(state, strict=False)
    models = (before.to(device, memory_format=torch.channels_last).eval(), upgraded)
    loaded = [pseudo_collate([images[row]]) for row in range(min(len(images), 8))]
    jobs = [lambda model=model: [model.test_step(batch) for batch in loaded] for model in models]
    return [1e3 * seconds / len(loaded) for seconds in median_seconds(jobs, device, rounds=9)]


def _result(
    notes: list[str],
    outputs: Outputs,
    checked: Outputs,
    original: Mapping[str, Any],
    test_cfg: Mapping[str, Any],
    calibration: Calibration,
    times: list[float],
) -> UpgradeResult:
    def aps(settings: Mapping[str, Any]) -> dict[str, np.ndarray]:
        ap = 100 * average_precision(outputs.match(settings), resamples(len(outputs)))
        return dict(mAP=ap.mean(axis=1), AP50=ap[:, 0], AP75=ap[:, 5])

    before, after = aps(original), aps(test_cfg)
    return UpgradeResult(
        notes,
        before={name: values[0] for name, values in before.items()},
        after={name: values[0] for name, values in after.items()},
        gains={name: with_interval(after[name] - before[name]) for name in before},
        milliseconds=times,
        intervals=checked.interval_quality(test_cfg, calibration),
    )
