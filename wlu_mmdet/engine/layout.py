"""The channels-last memory format, which is faster on a CPU but breaks a few layers."""

import torch


def to_channels_last(model: torch.nn.Module) -> None:
    """Store a model's weights channels-last, unless one of its layers fails in that layout."""
    if not any(map(_needs_usual_layout, model.modules())):
        torch.nn.Module.to(model, memory_format=torch.channels_last)  # type: ignore[call-overload]


def _needs_usual_layout(layer: torch.nn.Module) -> bool:
    if any(kind.__module__.startswith("mmcv.ops") for kind in type(layer).__mro__):
        return True  # mmcv's ops misread channels-last inputs without an error
    # On a CPU, torch 2.13's backward pass of a strided 1 x 1 convolution kills the process if the
    # input has fewer channels than a vector register holds: 8 with AVX2, and 16 with AVX-512.
    is_pointwise = isinstance(layer, torch.nn.Conv2d) and layer.kernel_size == (1, 1)
    return is_pointwise and max(layer.stride) > 1 and layer.weight.size(1) < 16  # type: ignore
