"""Test-time augmentation that keeps the uncertainty."""

import warnings
from typing import Any

from mmdet.models import DetTTAModel
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_flip
from mmengine.structures import InstanceData

from ..core.table import CALIBRATED
from ..postprocess import PostProcessor
from ..postprocess.suppress import NMS

_FLIPPED_EDGES = dict(horizontal=[2, 1, 0, 3], vertical=[0, 3, 2, 1], diagonal=[2, 3, 0, 1])


@MODELS.register_module()
class WLUTTAModel(DetTTAModel):
    """``DetTTAModel`` that keeps the uncertainty, and accepts the plugin's ``nms`` types.

    Calibrated intervals and probabilities are dropped: they are not valid for merged boxes.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.merge = PostProcessor.parse(self.tta_cfg)

    def _merge_single_sample(self, data_samples: list[DetDataSample]) -> DetDataSample:
        detections = InstanceData.cat(list(map(_unflipped, data_samples)))
        detections = (self.merge.suppressor or NMS())(detections)
        merged = data_samples[0]
        limit = self.merge.max_per_img
        merged.pred_instances = detections[: limit if limit >= 0 else None]
        merged.pop("intervals", None)
        return merged


def _unflipped(sample: DetDataSample) -> InstanceData:
    detections = sample.pred_instances.clone()
    if [detections.pop(name) for name in CALIBRATED if name in detections]:
        warnings.warn(
            "No intervals: they were not calibrated for merged boxes. See `wlu upgrade --flip`.",
            stacklevel=1,
        )
    if sample.get("flip"):
        detections.bboxes = bbox_flip(detections.bboxes, sample.ori_shape, sample.flip_direction)
        if "edge_stds" in detections:
            detections.edge_stds = detections.edge_stds[:, _FLIPPED_EDGES[sample.flip_direction]]
    return detections
