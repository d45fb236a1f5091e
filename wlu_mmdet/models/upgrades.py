"""``wlu upgrade`` adds post-processing steps and a calibrator, which apply or lapse together.

The config of an upgraded model keeps the ``test_cfg`` that it had before. The added steps are
stored in the calibrator, and apply only while the weights and the config are those that it was
fitted with. In this module, ``detector`` is always a ``WLUDetector``.
"""

import warnings
from dataclasses import replace
from typing import Any

from mmengine.config import Config

from ..core.calibration.calibrator import Calibrator
from ..postprocess.keys import box_section, flattened, with_keys
from ..postprocess.pipeline import PostProcessor
from .plan import Plan
from .sources import BeforeNMS, Decoded, FinalBoxes, Source
from .validity import changed_settings, checksum_of, settings_of
from .variance_branch import BRANCH_COLUMNS

LOOSE_IOU = 0.75  # a learnt score demotes duplicates, so an upgrade may let NMS keep more of them
_STRICT_IOU = 0.45  # the lowest threshold in MMDetection's configs of detectors that can be fused


def record_upgrade(detector: Any, plan: Plan, cfg: Config, weights: dict) -> dict[str, Any]:
    """Return the calibrator's ``settings`` for a model with this plan, config and state dict.

    They are the ``checksum`` of the weights, the config's ``settings`` that can move a box, the
    ``steps`` that are added to ``test_cfg``, and the name of the ``source`` of the candidates.
    """
    return dict(
        checksum=checksum_of(weights),
        settings=settings_of(cfg.model, {**detector.test_cfg, **cfg.model.test_cfg}, cfg),
        steps=plan.post.changes_from(PostProcessor.parse(cfg.model.test_cfg)),
        source=type(plan.source).__name__,
    )


def choose_plan(detector: Any) -> Plan:
    """Return the upgraded plan if the detector's calibrator holds, and else the earlier plan."""
    calibrator: Calibrator | None = detector.calibrator
    if not calibrator:
        plan = baseline_plan(detector)
        if plan.post.changes_from(detector.post):
            _warn_of_lapse("the checkpoint has no calibration", detector, plan)
        return plan

    # A lower max_per_img only cuts the final list, so it is applied after the calibrator.
    post, test_cfg, cut = detector.post, detector.test_cfg, -1
    limit = _recorded_limit(calibrator)  # None and -1 mean no limit
    if post.max_per_img >= 0 and (limit is None or not 0 <= limit <= post.max_per_img):
        test_cfg, cut = with_keys(test_cfg, max_per_img=limit), post.max_per_img
        post = post.replace(max_per_img=-1 if limit is None else limit)

    now = settings_of(detector.built_from, test_cfg, detector.cfg)
    changed = changed_settings(calibrator.settings["settings"], now)
    if changed or calibrator.settings["checksum"] != checksum_of(detector.state_dict()):
        plan = baseline_plan(detector)
        cause = f"{', '.join(changed) or 'the weights'} changed since calibration"
        _warn_of_lapse(cause, detector, plan)
        return plan

    source: Source = FinalBoxes(detector)
    if detector.head_decoder:
        source = Decoded(detector.head_decoder, detector.variance_branch)
    elif calibrator.settings.get("source") == "BeforeNMS":
        source = BeforeNMS()
    plan = Plan.of(detector, post.replace(**calibrator.settings.get("steps", {})), source).clipped()
    calibrator = calibrator.with_coverage(**flattened(test_cfg).get("intervals") or {})
    return replace(plan, calibrator=calibrator, max_per_img=cut)


def baseline_plan(detector: Any) -> Plan:
    """Return the plan that the detector had before any upgrade or calibration.

    Up to format 2, an upgrade wrote its steps and ``intervals`` into the config, over the earlier
    values. Those steps are taken out again, and a threshold that it may have raised is lowered.
    The earlier threshold is lost: an upgrade set it to ``LOOSE_IOU``, or raised it by at most 0.1.
    A model that was trained from such a config has no calibrator, but has those steps too.
    """
    post, calibrator = detector.post, detector.calibrator
    if detector.variance_branch:
        post = post.without(BRANCH_COLUMNS - detector.head_decoder.columns)
    is_old = "steps" not in calibrator.settings if calibrator else True
    if is_old and "intervals" in flattened(detector.test_cfg):
        threshold = post.suppressor.iou_threshold if post.fuses else None
        if threshold == LOOSE_IOU:
            post = post.with_nms("nms", iou_threshold=_STRICT_IOU)
        elif threshold and calibrator and calibrator.model.rescores:
            post = post.with_nms("nms", iou_threshold=round(max(threshold - 0.1, 0), 3))
        post = post.replace(flip=False)
    return Plan.of(detector, post)


def baseline_config(detector: Any) -> Config:
    """Return a copy of the detector's config, without anything that an upgrade put into it."""
    cfg = Config(detector.cfg.to_dict(), format_python_code=False)
    undone = baseline_plan(detector).post.changes_from(detector.post)
    cfg.model.test_cfg = with_keys(cfg.model.test_cfg, **undone)
    box_section(cfg.model.test_cfg).pop("intervals", None)
    cfg.model.pop("variance_branch", None)
    return cfg


def _recorded_limit(calibrator: Calibrator) -> int | None:
    """Return the ``max_per_img`` that the calibrator was fitted with, if there was one."""
    recorded = calibrator.settings["settings"]["test_cfg"]
    two_stage = recorded.get("test_cfg.rcnn", {})
    return two_stage.get("max_per_img", recorded.get("test_cfg.max_per_img"))


def _warn_of_lapse(cause: str, detector: Any, plan: Plan) -> None:
    outcome = "the model predicts as it did before `wlu upgrade` or `wlu calibrate`"
    if undone := plan.post.changes_from(detector.post):
        outcome += f", as far as that is known: with {undone}"
    warnings.warn(f"No intervals: {cause}. The whole upgrade is off, so {outcome}.", stacklevel=1)
