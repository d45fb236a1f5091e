"""A backbone and neck in one, small enough to train from scratch on a CPU."""

from collections.abc import Sequence

from mmcv.cnn import ConvModule
from mmdet.registry import MODELS
from mmengine.model import BaseModule
from torch import Tensor, nn
from torch.nn.functional import interpolate


def _conv(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> ConvModule:
    return ConvModule(inputs, outputs, size, stride, int(size == 3), norm_cfg=dict(type="BN"))


@MODELS.register_module()
class TinyPyramid(BaseModule):
    """A dozen plain convolutions, down to stride 32 and back up to stride 8.

    On a CPU, small networks spend most of their time on their finest maps and on the overhead
    of each layer. So this one starts with 4 x 4 patches, and has few, dense layers.

    Args:
        channels: At strides 4, 8, 16 and 32.
        out_strides: The maps to return, in this order, out of 8, 16 and 32.
    """

    def __init__(
        self,
        channels: Sequence[int] = (24, 32, 64, 96),
        out_strides: Sequence[int] = (32, 16, 8),
        init_cfg: dict | None = None,
    ) -> None:
        super().__init__(init_cfg)
        self.out_strides = out_strides
        self.stem = _conv(3, channels[0], size=4, stride=4)
        self.down = nn.ModuleList(_conv(*channels[i : i + 2], stride=2) for i in range(3))
        self.refine = nn.ModuleList(_conv(width, width) for width in channels[1:])
        self.up = nn.ModuleList(_conv(channels[i + 1], channels[i], size=1) for i in (1, 2))
        self.merge = nn.ModuleList(_conv(width, width) for width in channels[1:3])

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        x, maps = self.stem(images), []
        for down, refine in zip(self.down, self.refine, strict=True):
            x = down(x)
            maps.append(x := x + refine(x))
        for level in (1, 0):
            context = interpolate(self.up[level](maps[level + 1]), scale_factor=2.0)
            maps[level] = self.merge[level](maps[level] + context)
        return tuple(maps[(8, 16, 32).index(stride)] for stride in self.out_strides)
