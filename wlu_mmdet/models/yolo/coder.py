"""The box encodings that YOLOv4 added to YOLOv3's."""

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

    ``encode`` returns the targets for sigmoid(x), sigmoid(y) and :func:`log_sizes`.

    Args:
        strides: The stride of each level.
        scale_x_y: A factor for each level. The offset of a box's centre in its cell is
            ``(sigmoid(t) - 0.5) * scale_x_y + 0.5``.
        new_coords: If true, size = anchor size * ``(2 * sigmoid(t)) ** 2``. If false, size =
            anchor size * ``exp(t)``.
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
        """Return ``scale_x_y`` for a stride, or elementwise for a tensor of strides."""
        return 1 + sum((stride == level) * (scale - 1) for level, scale in self.scales.items())

    def encode(self, bboxes: Tensor, gt_bboxes: Tensor, stride: Tensor | int) -> Tensor:
        xy, wh = super().encode(bboxes, gt_bboxes, stride).split(2, dim=-1)
        return torch.cat([(xy - 0.5) / self.scale_at(stride) + 0.5, wh], dim=-1)

    def decode(self, bboxes: Tensor, pred_bboxes: Tensor, stride: Tensor | int) -> Tensor:
        xy, wh = pred_bboxes.split(2, dim=-1)
        stock = torch.cat([cell_offsets(self, xy, stride), log_sizes(self, wh)], dim=-1)
        return super().decode(bboxes, stock, stride)


def cell_offsets(coder: YOLOBBoxCoder, sigmoids: Tensor, stride: Tensor | int) -> Tensor:
    """Return (N, 2) centres, in cells from the cell's top left, for (N, 2) sigmoids of x and y."""
    if isinstance(coder, DarknetBBoxCoder):
        return (sigmoids - 0.5) * coder.scale_at(stride) + 0.5
    return sigmoids


def log_sizes(coder: YOLOBBoxCoder, logits: Tensor) -> Tensor:
    """Return (N, 2) ln(box size / anchor size), for the head's (N, 2) outputs for w and h."""
    if isinstance(coder, DarknetBBoxCoder) and coder.new_coords:
        return 2 * (logsigmoid(logits) + math.log(2))
    return logits
