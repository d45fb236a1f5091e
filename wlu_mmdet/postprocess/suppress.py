"""NMS and its variants, on ``InstanceData``."""

from dataclasses import dataclass

import torch
from mmcv.ops import bbox_overlaps, soft_nms
from mmdet.registry import TASK_UTILS
from mmengine.structures import InstanceData
from torch import Tensor

from ..compat.mmcv_ops import require_ops
from ..ops import fuse_groups, nms_groups
from .instances import best_first, finite, first, replace


@dataclass
class Suppressor:
    """Base of the classes that ``test_cfg.nms`` selects. The options are ``batched_nms``'s.

    Args:
        iou_threshold: A box is suppressed by a better one that overlaps it by more than this.
        class_agnostic: Let boxes of different classes suppress each other.
        score_threshold: If positive, boxes with no higher score are dropped beforehand.
        max_num: If positive, the most boxes to return.
        offset: 1 if a box includes its last row and column of pixels.
        split_thr: Has no effect: memory is bounded without it.
    """

    iou_threshold: float = 0.45
    class_agnostic: bool = False
    score_threshold: float = 0.0
    max_num: int = -1
    offset: int = 0
    split_thr: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.iou_threshold <= 1:
            raise ValueError(f"iou_threshold must be in [0, 1], not {self.iou_threshold}.")

    def __call__(self, instances: InstanceData) -> InstanceData:
        """Return the survivors, best first, with their other fields kept.

        Of tied scores the earlier box wins. Boxes or scores that are not finite are dropped.
        """
        require_ops(instances.bboxes.device)
        instances = best_first(finite(instances))
        if self.score_threshold > 0:
            instances = instances[instances.scores > self.score_threshold]
        if not len(instances):
            return instances
        boxes = instances.bboxes.to(torch.float32, copy=True)  # mmcv's ops take nothing else
        boxes[:, 2:] += self.offset
        labels = torch.zeros_like(instances.labels) if self.class_agnostic else instances.labels
        return first(self.suppress(instances, boxes, labels), self.max_num or -1)

    def suppress(self, instances: InstanceData, boxes: Tensor, labels: Tensor) -> InstanceData:
        """Suppress sorted ``instances``, judging their overlaps by ``boxes`` and ``labels``."""
        raise NotImplementedError


def _leads(leaders: Tensor) -> Tensor:
    return leaders == torch.arange(len(leaders), device=leaders.device)


class NMS(Suppressor):
    """Plain per-class NMS, which is exact where ``batched_nms`` rounds its class offsets."""

    def suppress(self, instances: InstanceData, boxes: Tensor, labels: Tensor) -> InstanceData:
        return instances[_leads(nms_groups(boxes, labels, self.iou_threshold))]


@TASK_UTILS.register_module()
class MNMS(Suppressor):
    """NMS that moves each survivor to the mean of its group, weighted by ``score * IoU``.

    A group is a survivor and the boxes that it suppresses. Only coordinates change: the
    survivors, their scores and their other fields are those of plain NMS.

    >>> boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 20]])
    >>> pair = InstanceData(bboxes=boxes, scores=torch.tensor([0.9, 0.2]), labels=torch.zeros(2))
    >>> MNMS(iou_threshold=0.45)(pair).bboxes
    tensor([[ 0.,  0., 10., 11.]])
    """

    def suppress(self, instances: InstanceData, boxes: Tensor, labels: Tensor) -> InstanceData:
        leaders = nms_groups(boxes, labels, self.iou_threshold)
        leads = _leads(leaders)
        # A box without area has a NaN IoU with itself.
        ious = bbox_overlaps(boxes, boxes[leaders], aligned=True).masked_fill(leads, 1)
        weights = (instances.scores * ious)[:, None]
        fused = fuse_groups(instances.bboxes.to(weights.dtype), leaders, weights)
        return replace(instances, bboxes=fused)[leads]


@dataclass
class SoftNMS(Suppressor):
    """mmcv's Soft-NMS, which runs on the CPU, applied to one class at a time."""

    iou_threshold: float = 0.3
    sigma: float = 0.5
    min_score: float = 1e-3
    method: str = "linear"

    def suppress(self, instances: InstanceData, boxes: Tensor, labels: Tensor) -> InstanceData:
        options = (self.iou_threshold, self.sigma, self.min_score, self.method)
        kept, scores = [], []
        for label in labels.unique():
            members = (labels == label).nonzero().squeeze(1)
            decayed, order = soft_nms(boxes[members], instances.scores[members].float(), *options)
            kept.append(members[order])
            scores.append(decayed[:, 4])
        return best_first(replace(instances[torch.cat(kept)], scores=torch.cat(scores)))
