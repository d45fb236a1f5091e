"""The encodings of boxes that YOLOv4 added to YOLOv3's."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from mmdet.models.task_modules import YOLOBBoxCoder
from mmdet.registry import TASK_UTILS
from torch import Tensor
from torch.nn.functional import logsigmoid


@TASK_UTILS.register_module()
class DarknetBBoxCoder(YOLOBBoxCoder):
    """``YOLOBBoxCoder`` with two options of Darknet's ``[yolo]`` layer.

    ``encode`` gives the targets of the sigmoids of x and y, and of the ``log_sizes``.

    Args:
        strides: Of the levels.
        scale_x_y: For each level, how many cells the sigmoid of x or y spans, about the middle
            of its own.
        new_coords: Whether a size is ``(2 * sigmoid(t)) ** 2`` anchors, and not ``exp(t)``.
    """

    def __init__(
        self,
        strides: Sequence[int],
        scale_x_y: Sequence[float],
        new_coords: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.scales, self.new_coords = dict(zip(strides, scale_x_y, strict=True)), new_coords

    def scale_at(self, stride: Tensor | int) -> Tensor | float:
        return 1 + sum((stride == own) * (scale - 1) for own, scale in self.scales.items())

    def encode(self, bboxes: Tensor, gt_bboxes: Tensor, stride: Tensor | int) -> Tensor:
        xy, wh = super().encode(bboxes, gt_bboxes, stride).split(2, dim=-1)
        return torch.cat([(xy - 0.5) / self.scale_at(stride) + 0.5, wh], dim=-1)

    def decode(self, bboxes: Tensor, pred_bboxes: Tensor, stride: Tensor | int) -> Tensor:
        xy, wh = pred_bboxes.split(2, dim=-1)
        stock = torch.cat([cell_offsets(self, xy, stride), log_sizes(self, wh)], dim=-1)
        return super().decode(bboxes, stock, stride)


def cell_offsets(coder: YOLOBBoxCoder, sigmoids: Tensor, stride: Tensor | int) -> Tensor:
    """From the (N, 2) sigmoids of x and y to centres, in cells from their cell's corner."""
    if isinstance(coder, DarknetBBoxCoder):
        return (sigmoids - 0.5) * coder.scale_at(stride) + 0.5
    return sigmoids


def log_sizes(coder: YOLOBBoxCoder, logits: Tensor) -> Tensor:
    """From the (N, 2) outputs for w and h to the logarithms of sizes over their anchors'."""
    if isinstance(coder, DarknetBBoxCoder) and coder.new_coords:
        return 2 * (logsigmoid(logits) + math.log(2))
    return logits
