"""Non-maximum suppression (NMS) and its variants."""

from dataclasses import dataclass

import torch
from mmcv.ops import soft_nms
from mmdet.registry import TASK_UTILS
from mmengine.structures import InstanceData
from torch import Tensor

from ..core.boxes import box_iou
from ..core.table import BoxTable, first_of_each, where
from .instances import from_instances, to_instances
from .nms import nms_leaders


@dataclass
class Suppressor:
    """Base of the classes that ``test_cfg.nms`` selects. The options are ``batched_nms``'s.

    Args:
        iou_threshold: A box is suppressed by a better one that overlaps it by more than this.
        class_agnostic: Let boxes of different classes suppress each other.
        score_threshold: If positive, boxes with no higher score are dropped beforehand.
        max_num: If positive, the most boxes to return for an image.
        offset: 1 if a box includes its last row and column of pixels.
        split_thr: Has no effect: memory is bounded without it.
    """

    iou_threshold: float = 0.45
    class_agnostic: bool = False
    score_threshold: float = 0.0
    max_num: int = -1
    offset: int = 0
    split_thr: int | None = None
    needs = ""  # the name of a column of uncertainty that it reads

    def __post_init__(self) -> None:
        if not 0 <= self.iou_threshold <= 1:
            raise ValueError(f"iou_threshold must be in [0, 1], not {self.iou_threshold}.")

    def __call__(self, instances: InstanceData) -> InstanceData:
        """Return the survivors, best first, with their other fields kept.

        Of tied scores the earlier box wins. Boxes or scores that are not finite are dropped.
        """
        boxes = from_instances([instances])
        return to_instances(self.apply(boxes[boxes.best_first(where(boxes.finite()))]), 1)[0]

    def apply(self, boxes: BoxTable) -> BoxTable:
        """Return the survivors of finite boxes that are sorted by image, and then best first."""
        if self.score_threshold > 0:
            boxes = boxes[boxes.scores > self.score_threshold]
        corners = boxes.bboxes.float()  # mmcv's ops take nothing else
        if self.offset:
            corners = corners + corners.new_tensor([0, 0, self.offset, self.offset])
        groups = boxes.images * 2**32 + (0 if self.class_agnostic else boxes.labels.long())
        boxes = self.suppress(boxes, corners, groups)
        if self.max_num > 0:
            boxes = boxes[first_of_each(boxes.images, boxes.indices(), self.max_num)]
        return boxes

    def suppress(self, boxes: BoxTable, corners: Tensor, groups: Tensor) -> BoxTable:
        """Return the survivors, best first. Boxes of one group compete."""
        raise NotImplementedError


class NMS(Suppressor):
    """Plain per-class NMS, which is exact where ``batched_nms`` rounds its class offsets."""

    find_leaders = staticmethod(nms_leaders)  # export replaces it

    def suppress(self, boxes: BoxTable, corners: Tensor, groups: Tensor) -> BoxTable:
        return boxes[self.find_leaders(corners, groups, self.iou_threshold) == boxes.indices()]


@TASK_UTILS.register_module()
class MNMS(NMS):
    """NMS that moves each survivor to the mean of its group, weighted by ``score * IoU``.

    A group is a survivor and the boxes that it suppresses. Only coordinates change: the
    survivors, their scores and their other fields are those of plain NMS.

    >>> boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 20]])
    >>> pair = InstanceData(bboxes=boxes, scores=torch.tensor([0.9, 0.2]), labels=torch.zeros(2))
    >>> MNMS(iou_threshold=0.45)(pair).bboxes
    tensor([[ 0.,  0., 10., 11.]])
    """

    def suppress(self, boxes: BoxTable, corners: Tensor, groups: Tensor) -> BoxTable:
        leaders = self.find_leaders(corners, groups, self.iou_threshold)
        survives = leaders == boxes.indices()
        ious = box_iou(corners, corners.index_select(0, leaders)).masked_fill(survives, 1)
        weights = self.weights(boxes, ious.unsqueeze(1)).expand(-1, 4).contiguous()

        # Averaging offsets from the survivor keeps a box without a group exactly in its place.
        edges, columns = boxes.bboxes.to(weights.dtype), boxes.columns()
        offsets = edges - edges.index_select(0, leaders)
        averaged = {f"group_{n}": columns[n] for n in ("edge_stds", "shifts") if n in columns}
        values = [offsets, offsets * offsets, *averaged.values()]
        terms = torch.cat([weights, *(each * weights for each in values)], dim=1)
        survivors = where(survives)
        sums = torch.zeros_like(terms).index_add_(0, leaders, terms).index_select(0, survivors)
        totals = sums[:, :4]
        divisors = totals.clamp(min=1e-37)
        moves, squares, *means = (each / divisors for each in sums[:, 4:].split(4, dim=1))

        kept = boxes[survivors]
        return kept.replace(
            bboxes=kept.bboxes + moves,
            group_spreads=(squares - moves * moves).relu().sqrt(),
            group_weights=totals,
            **dict(zip(averaged, means, strict=True)),
        )

    def weights(self, boxes: BoxTable, ious: Tensor) -> Tensor:
        """Return a weight for each box (N, 1) or edge (N, 4), given its IoU with its survivor."""
        return boxes.scores.unsqueeze(1) * ious


@TASK_UTILS.register_module()
@dataclass
class VarianceMNMS(MNMS):
    """M-NMS that also divides each edge's weight by its standard deviation to the ``power``."""

    power: float = 2.0
    needs = "edge_stds"

    def weights(self, boxes: BoxTable, ious: Tensor) -> Tensor:
        return (
            super().weights(boxes, ious) * boxes.require("edge_stds").clamp(min=1e-4) ** -self.power
        )


@TASK_UTILS.register_module()
@dataclass
class VarianceVoting(MNMS):
    """Softer-NMS's fusion: each edge weighs ``exp(-(1 - IoU)^2 / temperature) / variance``.

    Only a survivor's group votes. At the default settings, any other box would weigh under 1e-13.
    """

    temperature: float = 0.01
    needs = "edge_stds"

    def weights(self, boxes: BoxTable, ious: Tensor) -> Tensor:
        nearness = ((1 - ious).square() / -self.temperature).exp()
        return nearness / boxes.require("edge_stds").clamp(min=1e-4).square()


@dataclass
class SoftNMS(Suppressor):
    """mmcv's Soft-NMS, which runs on the CPU, applied to one class at a time."""

    iou_threshold: float = 0.3
    sigma: float = 0.5
    min_score: float = 1e-3
    method: str = "linear"

    def suppress(self, boxes: BoxTable, corners: Tensor, groups: Tensor) -> BoxTable:
        options = (self.iou_threshold, self.sigma, self.min_score, self.method)
        corners, groups = corners.cpu(), groups.cpu()
        scores = boxes.scores.to("cpu", torch.float32, copy=True)
        kept = torch.zeros_like(scores, dtype=torch.bool)
        for group in groups.unique():
            members = where(groups == group)
            decayed, order = soft_nms(corners[members], scores[members], *options)
            scores[members[order]], kept[members[order]] = decayed[:, 4], True
        boxes = boxes.replace(scores=scores.to(boxes.images.device))
        return boxes[boxes.best_first(where(kept).to(boxes.images.device))]
