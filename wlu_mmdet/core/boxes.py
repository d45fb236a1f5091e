"""Geometry of (x1, y1, x2, y2) boxes, as torch tensors or NumPy arrays.

Leading dimensions broadcast, so ``box_iou(a[:, None], b)`` compares every pair.
"""

from typing import Any

import numpy as np
import torch

Array = Any  # a torch tensor or a NumPy array

EDGES = ("x1", "y1", "x2", "y2")


def library_of(array: Array) -> Any:
    """Return the module ``torch`` or ``numpy``, whichever ``array`` belongs to."""
    return torch if isinstance(array, torch.Tensor) else np


def box_sizes(boxes: Array) -> Array:
    """Return the (..., 2) width and height of (..., 4) boxes."""
    return boxes[..., 2:] - boxes[..., :2]


def box_centres(boxes: Array) -> Array:
    """Return the (..., 2) x and y of the centres of (..., 4) boxes."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def per_edge(pairs: Array) -> Array:
    """Repeat (..., 2) values for x and y as (..., 4) values for x1, y1, x2 and y2."""
    cat = torch.cat if isinstance(pairs, torch.Tensor) else np.concatenate
    return cat([pairs, pairs], -1)


def edge_sizes(boxes: Array) -> Array:
    """Return the (..., 4) size of the box across each edge: width, height, width, height."""
    return per_edge(box_sizes(boxes))


def _edges(boxes: Array) -> Any:
    """Return x1, y1, x2 and y2. For a tensor, one call is faster than four slices."""
    return (
        boxes.unbind(-1) if isinstance(boxes, torch.Tensor) else [boxes[..., i] for i in range(4)]
    )


def box_area(boxes: Array) -> Array:
    """Return the (...) areas of (..., 4) boxes."""
    x1, y1, x2, y2 = _edges(boxes)
    return (x2 - x1) * (y2 - y1)


def intersection_area(a: Array, b: Array) -> Array:
    """Return the (...) area that (..., 4) boxes ``a`` share with (..., 4) boxes ``b``."""
    library, (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) = library_of(a), _edges(a), _edges(b)
    width = library.minimum(ax2, bx2) - library.maximum(ax1, bx1)
    height = library.minimum(ay2, by2) - library.maximum(ay1, by1)
    return width.clip(min=0) * height.clip(min=0)


def box_iou(a: Array, b: Array) -> Array:
    """Return the (...) intersection over union of (..., 4) boxes. It is 0 for an empty box."""
    shared = intersection_area(a, b)
    return shared / (box_area(a) + box_area(b) - shared).clip(min=1e-30)


def border_margins(boxes: torch.Tensor, limits: torch.Tensor) -> torch.Tensor:
    """Return the (N, 4) distance from each edge to the image border on the same side.

    Args:
        boxes: (N, 4).
        limits: (N, 4) width, height, width and height of each box's image.
    """
    return torch.cat([boxes[:, :2], (limits - boxes)[:, 2:]], dim=1)


def outwards(shifts: torch.Tensor) -> torch.Tensor:
    """Negate the (N, 4, ...) shifts of x1 and y1, so that a positive shift enlarges the box."""
    return torch.cat([-shifts[:, :2], shifts[:, 2:]], dim=1)
