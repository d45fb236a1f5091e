"""Every anchor of a YOLOv3 head in one table, built once for each input size."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from mmdet.models import YOLOV3Head
from mmdet.models.task_modules import YOLOAnchorGenerator
from torch import Tensor

from ...ops import box_centres, box_sizes


class Priors(NamedTuple):
    """The A anchors of all levels, in the head's order."""

    boxes: Tensor  # (A, 4)
    table: Tensor  # (A, 5) the cell's left and top, half the width and height, and the stride
    starts: list[int]  # the index of each level's first anchor, and then A


def priors_for(head: YOLOV3Head, pred_maps: Sequence[Tensor]) -> Priors:
    grids = tuple(tuple(pred_map.shape[-2:]) for pred_map in pred_maps)
    return _priors(head.prior_generator, tuple(head.featmap_strides), grids, pred_maps[0].device)


@functools.lru_cache(maxsize=32)  # the paper trains on ten sizes
@torch.inference_mode(False)  # so that training can use what a prediction cached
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
    return Priors(boxes, table, [sum(sizes[:level]) for level in range(len(sizes) + 1)])
