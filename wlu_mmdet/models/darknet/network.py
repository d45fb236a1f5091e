"""A Darknet network as a backbone, without the final prediction convolutions."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import torch
from mmcv.cnn import ConvModule, build_activation_layer
from mmengine.model import BaseModule
from mmengine.registry import MODELS  # the root registry, where mmcv looks up convolutions
from torch import Tensor, nn
from torch.nn.functional import pad

ACTIVATIONS: dict[str, dict | None] = {
    "leaky": dict(type="LeakyReLU", negative_slope=0.1),
    "linear": None,
    "logistic": dict(type="Sigmoid"),
    "mish": dict(type=nn.Mish),
    "relu": dict(type="ReLU"),
    "relu6": dict(type="ReLU6"),
    "swish": dict(type="Swish"),
}
_LUMA = (0.299, 0.587, 0.114)  # the weights of R, G and B in OpenCV, which Darknet uses


@MODELS.register_module()
class DarknetNetwork(BaseModule):
    """A backbone of Darknet layers. ``wlu import-darknet`` writes the arguments.

    Args:
        layers: One dict per layer, numbered as in the ``.cfg``, with an ``op`` and its options.
            ``sources`` lists the layers to read, by default the previous layer.
        outputs: The indices of the layers whose outputs are returned.
        grey: Convert the RGB input to one channel first.
        norm_eps: The epsilon of batch norm. Darknet uses 1e-5. The default is the value in
            OpenCV's Darknet reader; stored configs without this key rely on it.
    """

    def __init__(
        self,
        layers: Sequence[Mapping[str, Any]],
        outputs: Sequence[int],
        init_cfg: dict | None = None,
        grey: bool = False,
        norm_eps: float = 1e-6,
    ) -> None:
        super().__init__(init_cfg)
        self.layers = nn.ModuleList(_module(layer, norm_eps) for layer in layers)
        self.sources = [layer.get("sources") for layer in layers]
        self.outputs, self.grey = outputs, grey
        self.reused = set(outputs).union(*filter(None, self.sources))

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        """Return the feature maps of the ``outputs`` layers for (B, 3, H, W) images."""
        if self.grey:
            x = (x * x.new_tensor(_LUMA)[:, None, None]).sum(dim=1, keepdim=True)
        kept: dict[int, Tensor] = {}
        for i, (layer, sources) in enumerate(zip(self.layers, self.sources, strict=True)):
            x = layer(*(kept[source] for source in sources)) if sources else layer(x)
            if i in self.reused:
                kept[i] = x
        return tuple(kept[i] for i in self.outputs)


class _Route(nn.Module):
    """Split each input's channels into ``groups`` parts, and concatenate the ``group``-th parts."""

    def __init__(self, groups: int, group: int) -> None:
        super().__init__()
        self.groups, self.group = groups, group

    def forward(self, *inputs: Tensor) -> Tensor:
        return torch.cat([x.chunk(self.groups, dim=1)[self.group] for x in inputs], dim=1)


class _Elementwise(nn.Module):
    """Reduce the inputs with ``combine``, and apply the activation."""

    def __init__(self, combine: Callable[[Tensor, Tensor], Tensor], activation: str) -> None:
        super().__init__()
        self.combine, act_cfg = combine, ACTIVATIONS[activation]
        self.activate = build_activation_layer(act_cfg) if act_cfg else nn.Identity()

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.activate(reduce(self.combine, inputs))


def _add_shared_channels(x: Tensor, other: Tensor) -> Tensor:
    """Return ``x + other``, with the channels of ``other`` cut or zero-padded to those of ``x``."""
    if missing := int(x.size(1) - other.size(1)):
        other = pad(other, (0, 0, 0, 0, 0, missing)) if missing > 0 else other[:, :missing]
    return x + other


def _module(layer: Mapping[str, Any], norm_eps: float) -> nn.Module:
    match layer["op"]:
        case "conv":
            return ConvModule(
                *layer["channels"],
                layer["size"],
                layer.get("stride", 1),
                padding=layer["size"] // 2,
                groups=layer.get("groups", 1),
                norm_cfg=dict(type="BN", eps=norm_eps) if layer.get("norm", True) else None,
                act_cfg=ACTIVATIONS[layer["activation"]],
            )
        case "maxpool":
            size, stride = layer["size"], layer["stride"]
            if size % 2:
                return nn.MaxPool2d(size, stride, size // 2)
            uneven = nn.ConstantPad2d((size // 2 - 1, size // 2) * 2, -torch.inf)
            return nn.Sequential(uneven, nn.MaxPool2d(size, stride))
        case "avgpool":
            return nn.AdaptiveAvgPool2d(1)
        case "upsample":
            return nn.Upsample(scale_factor=layer["stride"])
        case "dropout":
            return nn.Dropout(layer["probability"])
        case "route":
            return _Route(layer.get("groups", 1), layer.get("group", 0))
        case "shortcut":
            return _Elementwise(_add_shared_channels, layer.get("activation", "linear"))
        case "product":
            return _Elementwise(torch.mul, layer["activation"])
        case "head":
            return nn.Identity()
    raise ValueError(f"Unknown op {layer['op']!r}.")


@MODELS.register_module()
class SkippedConv(nn.Conv2d):
    """An identity layer for ``conv_cfg``, which removes the bridge convolutions of ``YOLOV3Head``.

    In a Darknet model, any layers can precede a prediction, so ``DarknetNetwork`` runs them.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.weight = self.bias = None  # type: ignore[assignment]

    def forward(self, x: Tensor) -> Tensor:
        return x
