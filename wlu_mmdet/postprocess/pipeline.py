"""The one path from candidates to detections."""

from collections.abc import Mapping, Set
from functools import cached_property
from typing import Any

from mmdet.registry import TASK_UTILS

from ..ops import box_sizes
from .fields import Fields, Frames, best_first, every_row, finite, first_of_each, take, where
from .intervals import Calibration, Coverage
from .rescore import Rescorer
from .suppress import MNMS, NMS, SoftNMS, Suppressor

_MMCV_NAMES = {"nms": NMS, "soft_nms": SoftNMS}
_OTHER_LEVELS = (0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)  # for reliability plots


class PostProcessor:
    """Rescale, rescore, threshold, suppress, clip and add intervals, as ``test_cfg`` says.

    It reads ``correct_edges``, ``min_bbox_size``, ``rescore``, ``final_score_thr``, ``nms_pre``,
    ``nms``, ``max_per_img`` and ``intervals``. A key that is missing turns its step off, but
    there are intervals whenever there is a ``calibration``.
    """

    def __init__(self, test_cfg: Mapping[str, Any], calibration: Calibration | None = None) -> None:
        rescore, nms = test_cfg.get("rescore"), test_cfg.get("nms")
        self.rescore = _build(rescore, Rescorer, {}) if rescore else None
        self.suppress = _build({"type": "nms", **nms}, Suppressor, _MMCV_NAMES) if nms else None
        self.min_bbox_size = test_cfg.get("min_bbox_size", -1)
        self.final_score_thr = test_cfg.get("final_score_thr", 0)
        self.nms_pre = test_cfg.get("nms_pre", -1)
        self.max_per_img = test_cfg.get("max_per_img", -1)
        # Other heads than YOLOv3's clip in their own way, which plain NMS leaves as it is
        # unless there are to be intervals.
        self.clips = (
            test_cfg.get("clip_unfused", True)
            or isinstance(self.suppress, MNMS)
            or "intervals" in test_cfg
        )
        self.correct_edges = test_cfg.get("correct_edges", False)
        self.coverage = Coverage(**test_cfg.get("intervals") or {})
        self.calibration = calibration
        if calibration:  # which raises if its boxes are too few for the level
            self._factors = calibration.factors(self.coverage)

    @property
    def needs(self) -> set[str]:
        """The fields of uncertainty that the candidates must have."""
        needs = {step.needs for step in (self.rescore, self.suppress) if step and step.needs}
        return needs | ({"shifts"} if self.correct_edges else set())

    @cached_property
    def promise(self) -> dict[str, Any]:
        """The intervals' ``level`` and ``joint``, and their ``relative_widths`` at other levels."""
        assert self.calibration
        factors, count = self.calibration.factors, len(self.calibration.errors)
        levels = sorted({*_OTHER_LEVELS, self.coverage.level})
        others = [Coverage(level, self.coverage.joint) for level in levels]
        widths = [
            (other.level, (factors(other) / factors(self.coverage)).tolist())
            for other in others
            if other.boxes_needed <= count
        ]
        return dict(vars(self.coverage), relative_widths=widths)

    def __call__(self, candidates: Fields, frames: Frames, with_nms: bool = True) -> Fields:
        """Return a batch's detections, sorted by image and then best first.

        Args:
            candidates: ``images``, ``bboxes`` in input pixels, ``scores``, ``labels`` and more.
            frames: The pixels to give boxes and ``edge_stds`` in.
            with_nms: If false, return all that would have entered suppression.
        """
        if self.correct_edges:
            candidates = _corrected(candidates)
        found = _rescaled(candidates, frames)
        if self.rescore:
            found = self.rescore.apply(found)
        usable = finite(found) & (found["scores"] >= self.final_score_thr)
        if self.min_bbox_size >= 0:
            usable = usable & (box_sizes(found["bboxes"]).amin(dim=1) > self.min_bbox_size)
        rows = best_first(found, where(usable))
        found = take(found, first_of_each(found["images"], rows, self.nms_pre))
        if with_nms and self.suppress:
            found = self.suppress.apply(found)

        if self.clips:
            limits = frames.limits.index_select(0, found["images"])
            found = {**found, "bboxes": found["bboxes"].relu().minimum(limits)}
            rows = where(box_sizes(found["bboxes"]).amin(dim=1) > 0)  # the others lie outside
        else:
            rows = every_row(found)
        found = take(
            found, first_of_each(found["images"], rows, self.max_per_img if with_nms else -1)
        )
        if with_nms and self.calibration:
            found["edge_intervals"] = self.calibration.intervals(found, frames, self._factors)
        return found


def without_steps_that_need(test_cfg: Mapping[str, Any], fields: Set[str]) -> dict[str, Any]:
    """Turn off the steps that need any of ``fields``. Fusion by variance becomes M-NMS."""
    kept = {k: v for k, v in test_cfg.items() if not PostProcessor({k: v}).needs & fields}
    if "nms" in test_cfg and "nms" not in kept:
        shared = test_cfg["nms"].keys() & {"iou_threshold", "class_agnostic"}
        kept["nms"] = {"type": "MNMS", **{key: test_cfg["nms"][key] for key in shared}}
    return kept


def _build(settings: Mapping[str, Any], base: type, aliases: Mapping[str, type]) -> Any:
    kind = aliases.get(settings["type"], settings["type"])
    if isinstance(kind, str) and kind not in TASK_UTILS:
        parts = TASK_UTILS.module_dict.items()
        known = [name for name, part in parts if base in getattr(part, "__mro__", ())]
        raise ValueError(f"test_cfg has the type {kind!r}. Choose from {[*aliases, *known]}.")
    return TASK_UTILS.build({**settings, "type": kind})


def _corrected(found: Fields) -> Fields:
    """Move each edge by its expected error, which leaves none to expect."""
    return {**found, "bboxes": found["bboxes"] + found["shifts"], "shifts": found["shifts"] * 0}


def _rescaled(found: Fields, frames: Frames) -> Fields:
    """Undo the resize in every field that is measured in pixels."""
    scales = frames.scales.index_select(0, found["images"])
    in_pixels = [name for name in ("bboxes", "edge_stds", "shifts") if name in found]
    kept = {name: found[name] for name in found if name not in ("cells", "origins")}
    return kept | {name: found[name] / scales for name in in_pixels}
