"""Find the anchors that overlap each object, without comparing it with all of them."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...core.boxes import box_centres, box_iou, box_sizes
from .priors import Priors


class Overlaps(NamedTuple):
    """Pairs of an object and an anchor, numbered through the batch."""

    objects: Tensor  # in B * G
    anchors: Tensor  # in B * A
    ious: Tensor


def find_overlaps(priors: Priors, boxes: Tensor, min_ious: Tensor) -> Overlaps:
    """List every pair with a positive IoU of at least the object's ``min_ious``, and a few more.

    Anchors of one shape reach that IoU only within a window of cells around the object.

    Args:
        boxes: (B, G, 4).
        min_ious: (B, G).
    """
    shapes, per_image = priors.shapes, boxes.size(1)
    boxes, min_ious = boxes.flatten(0, 1), min_ious.flatten()[:, None]
    sizes, centres = box_sizes(boxes)[:, None], box_centres(boxes)[:, None]  # (B * G, 1, 2)
    areas = sizes.prod(dim=2) + shapes.sizes.prod(dim=1)  # (B * G, S)
    needed = 0.999 * areas * min_ious / (1 + min_ious)  # shared area, with room for rounding
    most = sizes.minimum(shapes.sizes)  # shared width and height
    reach = (sizes + shapes.sizes) / 2 - needed[..., None] / most.flip(2).clamp(min=1e-30)
    lows = ((centres - reach - shapes.origins) / shapes.strides).ceil().relu()
    highs = ((centres + reach - shapes.origins) / shapes.strides).floor().minimum(shapes.grids - 1)
    spans = torch.where((most.prod(dim=2) > needed)[..., None], (highs - lows + 1).relu(), 0)
    lows, spans = lows.minimum(shapes.grids).flatten(0, 1).long(), spans.flatten(0, 1).long()

    counts = spans.prod(dim=1)
    windows = torch.repeat_interleave(counts)  # (pairs,)
    places = torch.arange(len(windows), device=boxes.device) - (counts.cumsum(0) - counts)[windows]
    objects, kinds = windows // len(shapes.sizes), windows % len(shapes.sizes)
    widths = spans[windows, 0]
    cells = lows[windows] + torch.stack([places % widths, places // widths], dim=1)
    anchors = shapes.firsts[kinds] + (cells * shapes.steps[kinds]).sum(dim=1)
    ious = box_iou(boxes.index_select(0, objects), priors.boxes.index_select(0, anchors))
    return Overlaps(objects, objects // per_image * len(priors.boxes) + anchors, ious)
