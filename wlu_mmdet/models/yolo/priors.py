"""Every anchor of a YOLOv3 head in one table, built once for each input size."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from mmdet.models import YOLOV3Head
from mmdet.models.task_modules import YOLOAnchorGenerator
from torch import Tensor

from ...core.boxes import box_centres, box_sizes


class Shapes(NamedTuple):
    """The S anchor shapes of all levels. Each pair of values is for x and y."""

    sizes: Tensor  # (S, 2)
    origins: Tensor  # (S, 2) the centre of the anchor in the first cell
    strides: Tensor  # (S, 2)
    grids: Tensor  # (S, 2) the number of columns and rows
    firsts: Tensor  # (S,) the index of the anchor in the first cell
    steps: Tensor  # (S, 2) the increase of the anchor index per column and per row


class Priors(NamedTuple):
    """The A anchors of all levels, in the head's order."""

    boxes: Tensor  # (A, 4)
    table: Tensor  # (A, 5) the cell's left and top, half the anchor's width and height, the stride
    starts: list[int]  # the index of each level's first anchor, and then A
    shapes: Shapes


def priors_for(head: YOLOV3Head, pred_maps: Sequence[Tensor]) -> Priors:
    """Return the cached anchors of ``head`` for the sizes of these output maps."""
    grids = tuple(tuple(pred_map.shape[-2:]) for pred_map in pred_maps)
    return _priors(head.prior_generator, tuple(head.featmap_strides), grids, pred_maps[0].device)


@functools.lru_cache(maxsize=32)  # the paper trains on ten sizes
@torch.inference_mode(False)  # so that training can use anchors cached during inference
def _priors(
    generator: YOLOAnchorGenerator, strides: tuple[int, ...], grids: tuple, device: torch.device
) -> Priors:
    levels = generator.grid_priors(grids, device=device)
    boxes = torch.cat(levels)
    stride = torch.cat(
        [torch.full_like(level[:, :1], s) for level, s in zip(levels, strides, strict=True)]
    )
    table = torch.cat([box_centres(boxes) - stride / 2, box_sizes(boxes) / 2, stride], dim=1)
    sizes = [level.size(0) for level in levels]
    starts = [sum(sizes[:level]) for level in range(len(sizes) + 1)]
    return Priors(boxes, table, starts, _shapes(generator, grids, starts, boxes))


def _shapes(
    generator: YOLOAnchorGenerator, grids: tuple, starts: list[int], boxes: Tensor
) -> Shapes:
    levels = zip(generator.num_base_priors, generator.strides, grids, starts, strict=False)
    rows = [
        [*stride, width, height, count, count * width, start + shape]
        for count, stride, (height, width), start in levels
        for shape in range(count)
    ]
    strides, extents, steps, firsts = torch.tensor(rows, device=boxes.device).split(2, dim=1)
    anchors = boxes[firsts[:, 0]]
    return Shapes(box_sizes(anchors), box_centres(anchors), strides, extents, firsts[:, 0], steps)
