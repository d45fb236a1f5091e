"""Geometry of boxes. Leading dimensions broadcast."""

import torch
from torch import Tensor


def box_sizes(boxes: Tensor) -> Tensor:
    """(..., 4) -> (..., 2) width and height."""
    return boxes[..., 2:] - boxes[..., :2]


def box_centres(boxes: Tensor) -> Tensor:
    """(..., 4) -> (..., 2) x and y."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def paired_iou(a: Tensor, b: Tensor) -> Tensor:
    """(..., 4) and (..., 4) -> (...). Boxes without area have an IoU of 0."""
    ax1, ay1, ax2, ay2 = a.unbind(-1)
    bx1, by1, bx2, by2 = b.unbind(-1)
    shared = (torch.min(ax2, bx2) - torch.max(ax1, bx1)).relu()
    shared = shared * (torch.min(ay2, by2) - torch.max(ay1, by1)).relu()
    union = (ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - shared
    return shared / union.clamp(min=1e-30)
