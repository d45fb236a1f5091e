"""Find the anchors that overlap each ground-truth box, without comparing all pairs."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...core.boxes import box_centres, box_iou, box_sizes
from .priors import Priors


class Overlaps(NamedTuple):
    """Pairs of a ground-truth box and an anchor, with their IoU."""

    objects: Tensor  # (pairs,) index into the batch's B * G boxes
    anchors: Tensor  # (pairs,) index into the batch's B * A anchors
    ious: Tensor  # (pairs,)


def find_overlaps(priors: Priors, boxes: Tensor, min_ious: Tensor) -> Overlaps:
    """Find the pairs of a box and an anchor whose IoU is positive and at least ``min_ious``.

    Anchors of one shape can reach that IoU only within a window of cells around the box, so only
    those windows are searched.

    Args:
        priors: The anchors.
        boxes: (B, G, 4) ground-truth boxes.
        min_ious: (B, G) the IoU threshold of each box.

    Returns:
        All such pairs, and some pairs with a lower IoU.
    """
    shapes, per_image = priors.shapes, boxes.size(1)
    boxes, min_ious = boxes.flatten(0, 1), min_ious.flatten()[:, None]
    sizes, centres = box_sizes(boxes)[:, None], box_centres(boxes)[:, None]  # (B * G, 1, 2)
    areas = sizes.prod(dim=2) + shapes.sizes.prod(dim=1)  # (B * G, S)
    min_shared = 0.999 * areas * min_ious / (1 + min_ious)  # area, with a margin for rounding
    max_shared = sizes.minimum(shapes.sizes)  # width and height of the largest intersection
    min_sides = min_shared[..., None] / max_shared.flip(2).clamp(min=1e-30)
    radius = (sizes + shapes.sizes) / 2 - min_sides
    lows = ((centres - radius - shapes.origins) / shapes.strides).ceil().relu()
    highs = ((centres + radius - shapes.origins) / shapes.strides).floor().minimum(shapes.grids - 1)
    possible = max_shared.prod(dim=2) > min_shared
    spans = torch.where(possible[..., None], (highs - lows + 1).relu(), 0)
    lows, spans = lows.minimum(shapes.grids).flatten(0, 1).long(), spans.flatten(0, 1).long()

    counts = spans.prod(dim=1)
    windows = torch.repeat_interleave(counts)  # (pairs,)
    starts = counts.cumsum(0) - counts
    positions = torch.arange(len(windows), device=boxes.device) - starts[windows]
    objects, shape_ids = windows // len(shapes.sizes), windows % len(shapes.sizes)
    widths = spans[windows, 0]
    cells = lows[windows] + torch.stack([positions % widths, positions // widths], dim=1)
    anchors = shapes.firsts[shape_ids] + (cells * shapes.steps[shape_ids]).sum(dim=1)
    ious = box_iou(boxes.index_select(0, objects), priors.boxes.index_select(0, anchors))
    return Overlaps(objects, objects // per_image * len(priors.boxes) + anchors, ious)
