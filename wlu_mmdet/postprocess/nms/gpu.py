"""NMS groups on a GPU, with a number of waits for the host that does not grow with the input.

mmcv's kernel knows no classes, so each class is moved to a place of its own. That rounds the
coordinates, which can tip an IoU over the threshold, so its answer is checked on the true boxes.
"""

import torch
from mmcv.ops import nms
from torch import Tensor

from ...core.boxes import box_iou

# These two bound the memory. Only a batch that exceeds one takes more steps.
_MAX_BOXES = 2**15  # in one call of mmcv's kernel, whose bit mask is then 134 MB
_MAX_PAIRS = 2**21  # compared at once, at about 100 bytes each


def find_leaders(boxes: Tensor, labels: Tensor, iou_threshold: float) -> Tensor:
    """Return the (N,) index of the survivor that suppresses each box; see ``nms_leaders``."""
    labels, order = labels.sort(stable=True)
    boxes = boxes[order]
    index = torch.arange(len(boxes), device=boxes.device)
    starts = torch.searchsorted(labels, labels)  # of each box's class

    moved = _moved_apart(boxes, (starts == index).cumsum(0))
    kept = [
        block[nms(moved[block], -block.float(), iou_threshold)[1]]
        for block in index.split(_MAX_BOXES)
    ]
    survives = torch.zeros_like(index, dtype=torch.bool).index_fill_(0, torch.cat(kept), True)

    # True NMS is the one set of survivors that leaves exactly itself unsuppressed, and repeating
    # this step reaches it from any start. Nearly always, the first pass confirms mmcv's answer.
    while True:
        leaders = _first_suppressors(boxes, starts, survives, iou_threshold)
        if torch.equal(leaders == index, survives):
            return torch.empty_like(order).scatter_(0, order, order[leaders])
        survives = leaders == index


def _moved_apart(boxes: Tensor, places: Tensor) -> Tensor:
    """Lay the classes out on a square grid, which keeps the coordinates small."""
    side = places[-1:].sqrt().long() + 1
    cells = torch.stack([places // side, places % side] * 2, dim=1) - side // 2
    low, high = boxes.aminmax()
    return boxes + cells * (high - low + 1)


def _first_suppressors(
    boxes: Tensor, starts: Tensor, survives: Tensor, iou_threshold: float
) -> Tensor:
    """Index, for each box, the first earlier survivor of its class to suppress it, or itself."""
    survivors = survives.nonzero().squeeze(1)
    ends = survives.cumsum(0) - survives.long()  # each box meets survivors[end - count : end]
    counts = ends - ends[starts]
    index = torch.arange(len(boxes), device=boxes.device)
    leaders = index.clone()
    parts = int(counts.sum()) // _MAX_PAIRS + 1
    for part in (slice(offset, None, parts) for offset in range(min(parts, len(boxes)))):
        owners = torch.repeat_interleave(counts[part])  # (pairs,)
        pairs = torch.arange(len(owners), device=boxes.device)
        rows = index[part][owners]
        rivals = survivors[pairs + (ends[part] - counts[part].cumsum(0))[owners]]
        hits = box_iou(boxes[rows], boxes[rivals]) > iou_threshold
        leaders.scatter_reduce_(0, rows, torch.where(hits, rivals, rows), "amin")
    return leaders
