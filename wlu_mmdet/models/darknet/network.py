"""A Darknet network as a backbone, up to the convolutions that predict."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmcv.cnn import ConvModule
from mmengine.model import BaseModule
from mmengine.registry import MODELS  # the root, where mmcv looks for convolutions too
from torch import Tensor, nn

ACTIVATIONS = {
    "leaky": dict(type="LeakyReLU", negative_slope=0.1),
    "linear": None,
    "logistic": dict(type="Sigmoid"),
    "relu": dict(type="ReLU"),
    "swish": dict(type="Swish"),
}
_NORM = dict(type="BN", eps=1e-6)  # as in OpenCV's reader; torch's 1e-5 moves logits by 0.01


@MODELS.register_module()
class DarknetNetwork(BaseModule):
    """Layers that are numbered as in the ``.cfg``. ``wlu import-darknet`` writes the arguments.

    Args:
        layers: Each has an ``op`` and its options, and ``sources`` unless it reads the layer
            before it.
        outputs: The layers to return.
    """

    def __init__(
        self,
        layers: Sequence[Mapping[str, Any]],
        outputs: Sequence[int],
        init_cfg: dict | None = None,
    ) -> None:
        super().__init__(init_cfg)
        self.layers = nn.ModuleList(_module(layer) for layer in layers)
        self.sources = [layer.get("sources") for layer in layers]
        self.sums = {i for i, layer in enumerate(layers) if layer["op"] == "shortcut"}
        self.outputs = outputs
        self.reused = set(outputs).union(*filter(None, self.sources))

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        kept: dict[int, Tensor] = {}
        for i, (layer, sources) in enumerate(zip(self.layers, self.sources, strict=True)):
            if sources:
                first, *others = (kept[source] for source in sources)
                x = sum(others, first) if i in self.sums else torch.cat([first, *others], dim=1)
            x = layer(x)
            if i in self.reused:
                kept[i] = x
        return tuple(kept[i] for i in self.outputs)


def _module(layer: Mapping[str, Any]) -> nn.Module:
    match layer["op"]:
        case "conv":
            return ConvModule(
                *layer["channels"],
                layer["size"],
                layer.get("stride", 1),
                padding=layer["size"] // 2,
                groups=layer.get("groups", 1),
                norm_cfg=_NORM if layer.get("norm", True) else None,
                act_cfg=ACTIVATIONS[layer["activation"]],
            )
        case "maxpool":
            size, stride = layer["size"], layer["stride"]
            if size % 2:
                return nn.MaxPool2d(size, stride, size // 2)
            uneven = nn.ConstantPad2d((size // 2 - 1, size // 2) * 2, -torch.inf)
            return nn.Sequential(uneven, nn.MaxPool2d(size, stride))
        case "upsample":
            return nn.Upsample(scale_factor=layer["stride"])
        case "dropout":
            return nn.Dropout(layer["probability"])
        case "route" | "shortcut" | "head":
            return nn.Identity()
    raise ValueError(f"Unknown op {layer['op']!r}.")


@MODELS.register_module()
class SkippedConv(nn.Conv2d):
    """A ``conv_cfg`` that does nothing, to take the bridge convolutions out of ``YOLOV3Head``.

    In a Darknet model, the layers before a prediction are the network's, and can be any.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.weight = self.bias = None  # type: ignore[assignment]

    def forward(self, x: Tensor) -> Tensor:
        return x
