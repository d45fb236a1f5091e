"""Group boxes as per-class NMS does, and average each group."""

import torch
from mmcv.ops import bbox_overlaps, nms
from torch import Tensor

# Entries in the largest IoU matrix: 128 MB. Up to 5,792 boxes are handled in a single step.
_MAX_PAIRS = 2**25


def nms_groups(boxes: Tensor, labels: Tensor, iou_threshold: float) -> Tensor:
    """Find the survivor of per-class NMS that each box belongs to.

    A box is suppressed by the first survivor of its class whose IoU with it is strictly above
    the threshold.

    Args:
        boxes: (N, 4), finite, float32, best first. Their order settles tied scores.
        labels: (N,) integers.

    Returns:
        (N,) index of the survivor that suppresses each box. A survivor has its own index.

    >>> boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 9], [0, 0, 10, 9]])
    >>> nms_groups(boxes, torch.tensor([0, 0, 1]), 0.5)
    tensor([0, 0, 2])
    """
    count = len(boxes)
    labels, order = labels.sort(stable=True)
    boxes = boxes[order]
    index = torch.arange(count, device=boxes.device)
    leaders = index.clone()

    # Blocks bound the memory. Classes are contiguous, so of all earlier boxes a block meets
    # only the survivors of the class that it starts in.
    block_size = max(_MAX_PAIRS // max(count, 1), 1)
    for start in range(0, count, block_size):
        block = index[start : start + block_size]
        if start:
            earlier = index[:start][(leaders == index)[:start] & (labels[:start] == labels[start])]
            leaders[block] = _first_suppressors(boxes, labels, earlier, block, iou_threshold)
            block = block[leaders[block] == block]
        if len(block):
            leaders[block] = _suppress_within(boxes, labels, block, iou_threshold)
    return torch.empty_like(order).scatter_(0, order, order[leaders])


def _first_suppressors(
    boxes: Tensor, labels: Tensor, survivors: Tensor, block: Tensor, iou_threshold: float
) -> Tensor:
    """Index, for each box of ``block``, the first earlier survivor to suppress it, or itself."""
    if not len(survivors):
        return block
    hits = bbox_overlaps(boxes[block], boxes[survivors]) > iou_threshold  # (block, survivors)
    hits &= labels[block, None] == labels[survivors]
    found, first = hits.max(dim=1)
    return torch.where(found, survivors[first].minimum(block), block)


def _suppress_within(boxes: Tensor, labels: Tensor, block: Tensor, iou_threshold: float) -> Tensor:
    """Run per-class NMS on the boxes of ``block``, and index the survivor of each."""
    # mmcv's NMS knows no classes, so each class is moved to a place of its own.
    places = (labels[block].diff(prepend=labels[block[:1]]) != 0).cumsum(0)
    low, high = boxes[block].aminmax()
    moved = boxes[block] + places[:, None] * (high - low + 1)
    survivors = block[nms(moved, -torch.arange(len(block)).to(moved), iou_threshold)[1]]

    # Moving rounds the coordinates, which can tip an IoU over the threshold. True NMS is the one
    # set of survivors that leaves exactly itself unsuppressed, and repeating this step reaches
    # it from any start. Nearly always, the first pass only confirms mmcv's answer.
    while True:
        leaders = _first_suppressors(boxes, labels, survivors, block, iou_threshold)
        unsuppressed = block[leaders == block]
        if torch.equal(unsuppressed, survivors):
            return leaders
        survivors = unsuppressed


def fuse_groups(boxes: Tensor, leaders: Tensor, weights: Tensor) -> Tensor:
    """Move each group's leader to the weighted mean of the group.

    Args:
        boxes: (N, 4).
        leaders: (N,), from :func:`nms_groups`.
        weights: (N, 1), or (N, 4) to weigh each edge apart. Not negative.

    Returns:
        (N, 4). Boxes that lead nobody else, or a group without weight, are returned exactly.
    """
    shifts = torch.zeros_like(boxes).index_add_(0, leaders, weights * (boxes - boxes[leaders]))
    totals = torch.zeros_like(weights).index_add_(0, leaders, weights)
    return boxes + shifts / totals.clamp(min=torch.finfo(totals.dtype).tiny)
