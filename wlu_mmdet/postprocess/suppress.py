"""NMS and its variants."""

from dataclasses import dataclass

import torch
from mmcv.ops import soft_nms
from mmdet.registry import TASK_UTILS
from mmengine.structures import InstanceData
from torch import Tensor

from ..ops import group_means, nms_groups
from .fields import (
    Fields,
    best_first,
    every_row,
    finite,
    first_of_each,
    on_instances,
    require_fields,
    take,
    where,
)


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
    needs = ""  # a field of uncertainty

    def __post_init__(self) -> None:
        if not 0 <= self.iou_threshold <= 1:
            raise ValueError(f"iou_threshold must be in [0, 1], not {self.iou_threshold}.")

    def __call__(self, instances: InstanceData) -> InstanceData:
        """Return the survivors, best first, with their other fields kept.

        Of tied scores the earlier box wins. Boxes or scores that are not finite are dropped.
        """
        return on_instances(
            lambda found: self.apply(take(found, best_first(found, where(finite(found))))),
            instances,
        )

    def apply(self, found: Fields) -> Fields:
        """Suppress finite boxes that are sorted best first, each image's apart."""
        require_fields([self.needs], found)
        if self.score_threshold > 0:
            found = take(found, where(found["scores"] > self.score_threshold))
        boxes = found["bboxes"].float()  # mmcv's ops take nothing else
        if self.offset:
            boxes = boxes + boxes.new_tensor([0, 0, self.offset, self.offset])
        groups = found["labels"] * 0 if self.class_agnostic else found["labels"]
        if "images" in found:
            groups = groups + found["images"] * 2**32
        found = self.suppress(found, boxes, groups)
        if self.max_num > 0:
            images = found.get("images", found["labels"].long() * 0)
            found = take(found, first_of_each(images, every_row(found), self.max_num))
        return found

    def suppress(self, found: Fields, boxes: Tensor, groups: Tensor) -> Fields:
        """Return the survivors, best first. Boxes of one group compete."""
        raise NotImplementedError


class NMS(Suppressor):
    """Plain per-class NMS, which is exact where ``batched_nms`` rounds its class offsets."""

    find_leaders = staticmethod(nms_groups)

    def suppress(self, found: Fields, boxes: Tensor, groups: Tensor) -> Fields:
        leaders, ious = self.find_leaders(boxes, groups, self.iou_threshold)
        return self.fuse(found, leaders, ious, where(leaders == every_row(found)))

    def fuse(self, found: Fields, leaders: Tensor, ious: Tensor, survivors: Tensor) -> Fields:
        return take(found, survivors)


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

    def fuse(self, found: Fields, leaders: Tensor, ious: Tensor, survivors: Tensor) -> Fields:
        weights = self.weights(found, ious.unsqueeze(1))
        boxes = found["bboxes"].to(weights.dtype)
        offsets = boxes - boxes.index_select(0, leaders)  # so that a lone box stays exactly put
        clues = {f"group_{name}": found[name] for name in ("edge_stds", "shifts") if name in found}
        values = [offsets, offsets * offsets, *clues.values()]
        (moves, squares, *means), totals = group_means(values, weights, leaders, survivors)
        kept = take(found, survivors)
        return {
            **kept,
            "bboxes": kept["bboxes"] + moves,
            # What the group says of the fused box's error, for its intervals.
            "group_spreads": (squares - moves * moves).relu().sqrt(),
            "group_weights": totals,
            **dict(zip(clues, means, strict=True)),
        }

    def weights(self, found: Fields, ious: Tensor) -> Tensor:
        """Weigh each box (N, 1) or each edge (N, 4), given its (N, 1) IoU with its survivor."""
        return found["scores"].unsqueeze(1) * ious


@TASK_UTILS.register_module()
@dataclass
class VarianceMNMS(MNMS):
    """M-NMS that also divides each edge's weight by its standard deviation to the ``power``."""

    power: float = 2.0
    needs = "edge_stds"

    def weights(self, found: Fields, ious: Tensor) -> Tensor:
        return super().weights(found, ious) * found["edge_stds"].clamp(min=1e-4) ** -self.power


@TASK_UTILS.register_module()
@dataclass
class VarianceVoting(MNMS):
    """Softer-NMS's fusion: each edge weighs ``exp(-(1 - IoU)^2 / temperature) / variance``.

    Only a survivor's group votes. At the default settings, any other box would weigh under 1e-13.
    """

    temperature: float = 0.01
    needs = "edge_stds"

    def weights(self, found: Fields, ious: Tensor) -> Tensor:
        nearness = ((1 - ious).square() / -self.temperature).exp()
        return nearness / found["edge_stds"].clamp(min=1e-4).square()


@dataclass
class SoftNMS(Suppressor):
    """mmcv's Soft-NMS, which runs on the CPU, applied to one class at a time."""

    iou_threshold: float = 0.3
    sigma: float = 0.5
    min_score: float = 1e-3
    method: str = "linear"

    def suppress(self, found: Fields, boxes: Tensor, groups: Tensor) -> Fields:
        options = (self.iou_threshold, self.sigma, self.min_score, self.method)
        boxes, groups = boxes.cpu(), groups.cpu()
        scores = found["scores"].to("cpu", torch.float32, copy=True)
        kept = torch.zeros_like(scores, dtype=torch.bool)
        for group in groups.unique():
            members = where(groups == group)
            decayed, order = soft_nms(boxes[members], scores[members], *options)
            scores[members[order]], kept[members[order]] = decayed[:, 4], True
        device = found["scores"].device
        found = {**found, "scores": scores.to(device)}
        return take(found, best_first(found, where(kept.to(device))))
