"""NMS groups on the CPU, where mmcv's ``nms_match`` finds the groups of one class in one pass.

The bookkeeping is in NumPy, whose calls on small arrays cost a third of torch's.
"""

from itertools import chain

import numpy as np
import torch
from mmcv.ops.nms import ext_module  # the Python wrapper would make a tensor of each group
from torch import Tensor


def find_leaders(boxes: Tensor, labels: Tensor, iou_threshold: float) -> Tensor:
    """Return the (N,) index of the survivor that suppresses each box; see ``nms_leaders``."""
    order = labels.numpy().argsort(kind="stable")
    ordered = labels.numpy()[order]
    bounds = np.flatnonzero(np.concatenate([[True], ordered[1:] != ordered[:-1], [True]]))
    starts, sizes = bounds[:-1], bounds[1:] - bounds[:-1]
    ranks = np.arange(len(order), 0, -1, dtype=np.float32)  # as scores without ties
    scored = torch.from_numpy(np.column_stack([boxes.numpy()[order], ranks]))

    # The kernel suppresses at IoU >= threshold, and NMS only above it.
    just_above = float(max(np.nextafter(np.float32(iou_threshold), np.float32(2)), 1e-30))
    groups: list[list[int]] = []  # of positions within a class, the survivor first
    for start, size in zip(starts.tolist(), sizes.tolist(), strict=True):
        if size == 1:
            groups.append([0])
        else:
            groups += ext_module.nms_match(scored[start : start + size], iou_threshold=just_above)

    members = np.fromiter(chain.from_iterable(groups), np.int64, len(order)) + starts.repeat(sizes)
    lengths = np.fromiter(map(len, groups), np.int64, len(groups))
    leaders = np.empty_like(order)
    leaders[order[members]] = order[members[lengths.cumsum() - lengths]].repeat(lengths)
    return torch.from_numpy(leaders)
