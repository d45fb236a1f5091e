"""Geometry of boxes. Leading dimensions broadcast."""

import torch
from torch import Tensor


def box_sizes(boxes: Tensor) -> Tensor:
    """(..., 4) -> (..., 2) width and height."""
    return boxes[..., 2:] - boxes[..., :2]


def edge_sizes(boxes: Tensor) -> Tensor:
    """(..., 4) -> (..., 4) the size across each edge: width, height, width, height."""
    return per_edge(box_sizes(boxes))


def per_edge(pairs: Tensor) -> Tensor:
    """(..., 2) x and y -> (..., 4) x, y, x, y. ``Tensor.repeat`` takes five times as long."""
    return torch.cat([pairs, pairs], dim=-1)


def box_centres(boxes: Tensor) -> Tensor:
    """(..., 4) -> (..., 2) x and y."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def border_margins(boxes: Tensor, limits: Tensor) -> Tensor:
    """(N, 4) -> (N, 4) each edge's distance from its border of an image of size ``limits``."""
    return torch.cat([boxes[:, :2], (limits - boxes)[:, 2:]], dim=1)


def paired_iou(a: Tensor, b: Tensor) -> Tensor:
    """(..., 4) and (..., 4) -> (...). Boxes without area have an IoU of 0."""
    ax1, ay1, ax2, ay2 = a.unbind(-1)
    bx1, by1, bx2, by2 = b.unbind(-1)
    shared = (torch.min(ax2, bx2) - torch.max(ax1, bx1)).relu()
    shared = shared * (torch.min(ay2, by2) - torch.max(ay1, by1)).relu()
    union = (ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - shared
    return shared / union.clamp(min=1e-30)


def outwards(moves: Tensor) -> Tensor:
    """Turn (N, 4, ...) moves of x1, y1, x2, y2 into moves away from the centre, or back."""
    return torch.cat([-moves[:, :2], moves[:, 2:]], dim=1)
