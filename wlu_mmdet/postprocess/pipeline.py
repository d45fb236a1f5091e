"""The one path from candidates to detections."""

from collections.abc import Mapping
from typing import Any

from mmdet.registry import TASK_UTILS
from mmengine.structures import InstanceData

from .instances import best_first, finite, first, larger_than, replace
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

    def __call__(
        self,
        candidates: InstanceData,
        img_meta: Mapping[str, Any],
        rescale: bool = True,
        with_nms: bool = True,
    ) -> InstanceData:
        """Return one image's detections, best first.

        Args:
            candidates: ``bboxes`` in input pixels, ``scores``, ``labels`` and any other fields.
            img_meta: ``scale_factor`` and ``ori_shape`` if rescaling, else ``img_shape``.
            rescale: Give boxes and ``edge_stds`` in pixels of the original image.
            with_nms: If false, return all that would have entered suppression.
        """
        found = _rescaled(candidates, img_meta["scale_factor"]) if rescale else candidates
        if self.min_bbox_size >= 0:
            found = larger_than(found, self.min_bbox_size)
        found = finite(self.rescore(found) if self.rescore else best_first(found))
        found = first(found[found.scores >= self.final_score_thr], self.nms_pre)
        if with_nms and self.suppress:
            found = self.suppress(found)
        found = _clipped(found, img_meta["ori_shape" if rescale else "img_shape"])
        return first(found, self.max_per_img) if with_nms else found


def _rescaled(instances: InstanceData, scale_factor: tuple[float, float]) -> InstanceData:
    """Undo a resize by (x, y) factors, in every field that is measured in pixels."""
    scale = instances.bboxes.new_tensor(scale_factor).repeat(2)
    in_pixels = {"bboxes", "edge_stds"}.intersection(instances.keys())
    return replace(instances, **{name: instances[name] / scale for name in in_pixels})


def _clipped(instances: InstanceData, shape: tuple[int, ...]) -> InstanceData:
    """Clip boxes to an image of (height, width), and drop those with nothing inside it."""
    height, width = shape[:2]
    limits = instances.bboxes.new_tensor([width, height, width, height])
    return larger_than(replace(instances, bboxes=instances.bboxes.clamp(min=0).minimum(limits)), 0)
