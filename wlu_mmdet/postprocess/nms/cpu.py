"""NMS groups on the CPU, where mmcv's ``nms_match`` finds them in one pass.

The bookkeeping is in NumPy, whose calls on small arrays cost a third of torch's. Boxes are (4, N)
here, so that each coordinate is contiguous.
"""

from collections.abc import Sequence
from itertools import chain, pairwise
from typing import SupportsFloat

import numpy as np
import torch
from mmcv.ops.nms import ext_module  # the Python wrapper would make a tensor of each group
from torch import Tensor

# The kernel's time is quadratic, so it gets whole classes in blocks of about this many boxes.
_BLOCK = 256
_SWEEP = 30_000  # from so many boxes of one class, comparing neighbours alone is faster


@np.errstate(all="ignore")  # boxes too large or too small for float32 are redone below
def nms_groups(boxes: Tensor, labels: Tensor, iou_threshold: float) -> tuple[Tensor, Tensor]:
    order = labels.numpy().argsort(kind="stable")
    corners, classes = boxes.numpy().T.take(order, axis=1), labels.numpy()[order]
    index = np.arange(len(order))
    ranks = np.concatenate([[0], classes[1:] != classes[:-1]]).cumsum()  # of each box's class
    firsts, lasts = (ranks.searchsorted(ranks[::_BLOCK], side) for side in ("left", "right"))
    large = lasts[lasts - firsts > _BLOCK]  # such a class gets a block to itself
    bounds = sorted({*firsts.tolist(), *large.tolist(), len(order)})

    threshold = np.float32(iou_threshold)
    moved, slack = _moved_apart(corners, ranks, bounds)
    leaders = _match(moved, bounds, threshold - slack)

    # With the threshold lowered by the slack, the only possible mistake is a false member.
    ious = _iou(corners, corners.take(leaders, axis=1))
    wrong = ~((ranks == ranks[leaders]) & (ious > threshold)) & (leaders != index)
    for block in (~(slack < threshold)).nonzero()[0]:
        wrong[bounds[block] : bounds[block + 1]] = True
    for rank in set(ranks[wrong].tolist()):  # seldom any
        low, high = ranks.searchsorted([rank, rank + 1])
        just_above = max(np.nextafter(threshold, np.float32(2)), np.finfo(np.float32).tiny)
        leaders[low:high] = _match(corners, [low, high], [just_above])
        ious[low:high] = _iou(corners[:, low:high], corners[:, leaders[low:high]])
    ious[leaders == index] = 1

    places = np.empty_like(order)
    places[order] = index
    return torch.from_numpy(order[leaders][places]), torch.from_numpy(ious[places])


def _moved_apart(
    boxes: np.ndarray, ranks: np.ndarray, bounds: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Lay each block's classes out on a grid, and bound how far that can move its IoUs."""
    side = int(max(ranks[high - 1] - ranks[low] for low, high in pairwise(bounds)) ** 0.5) + 1
    each = np.arange(ranks[-1] + 1)
    cells = np.array([each % side, each // side % side] * 2, dtype=np.float32) - side // 2
    moved = boxes + (cells * (boxes.max() - boxes.min() + 1)).take(ranks, axis=1)
    sides = np.minimum(*(boxes[2:] - boxes[:2]))
    sides[sides <= 0] = np.inf  # a box without area overlaps nothing
    smallest = np.minimum.reduceat(sides, bounds[:-1])
    return moved, 8 * np.spacing(np.abs(moved).max()) / smallest + 1e-6


def _match(
    boxes: np.ndarray, bounds: Sequence[int], min_ious: Sequence[SupportsFloat] | np.ndarray
) -> np.ndarray:
    """Run NMS in each block regardless of class, suppressing at ``IoU >= min_iou``."""
    start, count = bounds[0], bounds[-1] - bounds[0]
    sizes = [high - low for low, high in pairwise(bounds)]
    scores = np.arange(count, 0, -1, dtype=np.float32)
    scored = torch.from_numpy(np.concatenate([boxes[:, start : start + count], scores[None]]).T)
    groups: list[list[int]] = []
    for block, min_iou in zip(scored.split(sizes), min_ious, strict=True):
        kernel = _sweep if len(block) > _SWEEP and float(min_iou) > 0 else ext_module.nms_match
        groups += kernel(block, iou_threshold=float(min_iou))
    members = np.fromiter(chain.from_iterable(groups), np.int64, count)
    members += np.array(bounds[:-1]).repeat(sizes)
    lengths = np.fromiter(map(len, groups), np.int64, len(groups))
    leaders = np.empty_like(members)
    leaders[members - start] = members[lengths.cumsum() - lengths].repeat(lengths)
    return leaders


def _sweep(scored: Tensor, iou_threshold: float) -> list[list[int]]:
    """``nms_match`` for sorted boxes, which compares each survivor with a window along x alone."""
    boxes = scored.numpy().T[:4]
    order = boxes[0].argsort()
    along_x, places, free = boxes.take(order, axis=1), order.argsort(), np.ones(len(order), bool)
    # A box that starts further left than this is too wide to reach the threshold.
    leftmost = boxes[0] - (boxes[2] - boxes[0]).clip(min=0) * (1.001 / iou_threshold - 1)
    lows, highs = along_x[0].searchsorted(leftmost), along_x[0].searchsorted(boxes[2])
    groups = []
    for row, place in enumerate(places.tolist()):
        if free[place]:
            free[place], box, window = False, boxes[:, row, None], slice(lows[row], highs[row])
            near = free[window] & (along_x[1, window] < box[3]) & (along_x[3, window] > box[1])
            rivals = near.nonzero()[0] + window.start
            rivals = rivals[_iou(box, along_x[:, rivals]) >= iou_threshold]
            free[rivals] = False
            groups.append([row, *order[rivals].tolist()])
    return groups


def _iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    def area(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        return np.multiply(*np.maximum(ends - starts, 0))

    shared = area(np.maximum(a[:2], b[:2]), np.minimum(a[2:], b[2:]))
    return shared / (area(a[:2], a[2:]) + area(b[:2], b[2:]) - shared)
