"""The one path from candidates to detections."""

from collections.abc import Mapping
from typing import Any

from mmdet.registry import TASK_UTILS

from ..ops import box_sizes
from .fields import Fields, Frames, best_first, finite, first_of_each, take, where
from .suppress import NMS, SoftNMS

_MMCV_NAMES = {"nms": NMS, "soft_nms": SoftNMS}


class PostProcessor:
    """Rescale, rescore, threshold, suppress and clip, as a model's ``test_cfg`` says.

    It reads ``min_bbox_size``, ``rescore``, ``final_score_thr``, ``nms_pre``, ``nms`` and
    ``max_per_img``. A key that is missing turns its step off.
    """

    def __init__(self, test_cfg: Mapping[str, Any]) -> None:
        rescore, nms = test_cfg.get("rescore"), test_cfg.get("nms")
        self.rescore = TASK_UTILS.build(rescore) if rescore else None
        self.suppress = None
        if nms:
            kind = nms.get("type", "nms")
            self.suppress = TASK_UTILS.build({**nms, "type": _MMCV_NAMES.get(kind, kind)})
        self.min_bbox_size = test_cfg.get("min_bbox_size", -1)
        self.final_score_thr = test_cfg.get("final_score_thr", 0)
        self.nms_pre = test_cfg.get("nms_pre", -1)
        self.max_per_img = test_cfg.get("max_per_img", -1)

    @property
    def needs(self) -> set[str]:
        """The fields of uncertainty that the candidates must have."""
        return {step.needs for step in (self.rescore, self.suppress) if step and step.needs}

    def __call__(self, candidates: Fields, frames: Frames, with_nms: bool = True) -> Fields:
        """Return a batch's detections, sorted by image and then best first.

        Args:
            candidates: ``images``, ``bboxes`` in input pixels, ``scores``, ``labels`` and more.
            frames: The pixels to give boxes and ``edge_stds`` in.
            with_nms: If false, return all that would have entered suppression.
        """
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

        boxes = found["bboxes"].relu().minimum(frames.limits.index_select(0, found["images"]))
        rows = where(box_sizes(boxes).amin(dim=1) > 0)  # the others lie outside the image
        rows = first_of_each(found["images"], rows, self.max_per_img if with_nms else -1)
        return take({**found, "bboxes": boxes}, rows)


def _rescaled(found: Fields, frames: Frames) -> Fields:
    """Undo the resize in every field that is measured in pixels."""
    scales = frames.scales.index_select(0, found["images"])
    in_pixels = [name for name in ("bboxes", "edge_stds") if name in found]
    return {**found, **{name: found[name] / scales for name in in_pixels}}
