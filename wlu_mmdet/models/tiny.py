"""A backbone and neck in one, small enough to train from scratch on a CPU."""

import math
from collections.abc import Sequence
from itertools import pairwise

from mmcv.cnn import ConvModule
from mmdet.registry import MODELS
from mmengine.model import BaseModule
from torch import Tensor, nn
from torch.nn.functional import interpolate


def _conv(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> ConvModule:
    return ConvModule(inputs, outputs, size, stride, int(size == 3), norm_cfg=dict(type="BN"))


@MODELS.register_module()
class TinyPyramid(BaseModule):
    """A small feature pyramid of plain convolutions, whose finest output has stride 8.

    On a CPU, small networks spend most of their time on the finest maps and on per-layer overhead.
    This network therefore starts with 4 x 4 patches, and has only a few, dense layers.

    Args:
        channels: The number of channels at strides 4, 8, 16 and so on.
        out_strides: The strides of the maps to return, in order. The smallest allowed is 8.
    """

    def __init__(
        self,
        channels: Sequence[int] = (16, 24, 48, 64),
        out_strides: Sequence[int] = (32, 16, 8),
        init_cfg: dict | None = None,
    ) -> None:
        super().__init__(init_cfg)
        self.out_levels = [int(math.log2(stride / 8)) for stride in out_strides]
        self.stem = _conv(3, channels[0], size=4, stride=4)
        self.down = nn.ModuleList(
            _conv(fine, coarse, stride=2) for fine, coarse in pairwise(channels)
        )
        self.refine = nn.ModuleList(_conv(width, width) for width in channels[1:])
        self.up = nn.ModuleList(
            _conv(coarse, fine, size=1) for fine, coarse in pairwise(channels[1:])
        )
        self.merge = nn.ModuleList(_conv(width, width) for width in channels[1:-1])

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Return one feature map for each of ``out_strides``, for (B, 3, H, W) images."""
        x, maps = self.stem(images), []
        for down, refine in zip(self.down, self.refine, strict=True):
            x = down(x)
            maps.append(x := x + refine(x))
        for level in reversed(range(len(self.up))):
            context = interpolate(self.up[level](maps[level + 1]), scale_factor=2.0)
            maps[level] = self.merge[level](maps[level] + context)
        return tuple(maps[level] for level in self.out_levels)
