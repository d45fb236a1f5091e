"""NMS groups on the CPU, where mmcv's ``nms_match`` finds them in one pass.

The bookkeeping is in NumPy, whose calls on small arrays cost a third of torch's.
"""

from itertools import chain, pairwise
from typing import SupportsFloat

import numpy as np
import torch
from mmcv.ops.nms import ext_module  # the Python wrapper would make a tensor of each group
from torch import Tensor

# The kernel's time is quadratic, so it gets whole classes in blocks of about this many boxes.
_BLOCK = 512


@np.errstate(all="ignore")  # boxes too large or too small for float32 fail the check below
def nms_groups(boxes: Tensor, labels: Tensor, iou_threshold: float) -> Tensor:
    order = labels.numpy().argsort(kind="stable")
    corners, classes = boxes.numpy()[order], labels.numpy()[order]
    index = np.arange(len(order))
    starts = classes.searchsorted(classes)  # of each box's class
    ranks = (starts == index).cumsum()

    threshold = np.float32(iou_threshold)
    leaders = np.empty_like(index)
    for low, high in pairwise([*sorted(set(starts[::_BLOCK].tolist())), len(index)]):
        moved, slack = _moved_apart(corners[low:high], ranks[low:high] - ranks[low])
        leaders[low:high] = low + _match(moved, threshold - slack) if slack < threshold else low

    # With the threshold lowered by the slack, the only possible mistake is a false member.
    members = (classes == classes[leaders]) & (_iou(corners, corners[leaders]) > threshold)
    for low in set(starts[~members & (leaders != index)].tolist()):  # seldom any
        high = classes.searchsorted(classes[low], side="right")
        just_above = max(np.nextafter(threshold, np.float32(2)), np.finfo(np.float32).tiny)
        leaders[low:high] = low + _match(corners[low:high], just_above)

    unsorted = np.empty_like(order)
    unsorted[order] = order[leaders]
    return torch.from_numpy(unsorted)


def _moved_apart(boxes: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, float]:
    """Lay the classes out on a grid, and bound how far the rounding can move an IoU."""
    side = int(places[-1] ** 0.5) + 1
    cells = np.stack(np.divmod(places, side) * 2, axis=1) - side // 2
    moved = boxes + cells.astype(np.float32) * (boxes.max() - boxes.min() + 1)
    sizes = boxes[:, 2:] - boxes[:, :2]
    smallest = sizes.min(where=sizes > 0, initial=np.inf)
    return moved, 8 * np.spacing(np.abs(moved).max()) / smallest + 1e-6


def _match(boxes: np.ndarray, min_iou: SupportsFloat) -> np.ndarray:
    """Run NMS regardless of class, suppressing at ``IoU >= min_iou``, and index the leaders."""
    scored = np.column_stack([boxes, -np.arange(len(boxes), dtype=np.float32)])
    groups = ext_module.nms_match(torch.from_numpy(scored), iou_threshold=float(min_iou))
    members = np.fromiter(chain.from_iterable(groups), np.int64, len(boxes))
    sizes = np.fromiter(map(len, groups), np.int64, len(groups))
    leaders = np.empty_like(members)
    leaders[members] = members[sizes.cumsum() - sizes].repeat(sizes)
    return leaders


def _iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    def area(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        sizes = np.maximum(ends - starts, 0)
        return sizes[:, 0] * sizes[:, 1]

    shared = area(np.maximum(a[:, :2], b[:, :2]), np.minimum(a[:, 2:], b[:, 2:]))
    return shared / (area(a[:, :2], a[:, 2:]) + area(b[:, :2], b[:, 2:]) - shared)
