"""Read a Darknet ``.weights`` file."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from mmcv.cnn import ConvModule
from mmdet.models import SingleStageDetector
from torch import Tensor


def read_weights(path: Path, needed: int) -> Tensor:
    """Return the floats in a file. Raise ``ValueError`` unless there are exactly ``needed``."""
    major, minor = np.pad(np.fromfile(path, "<i4", 2), (0, 2))[:2].tolist()
    header = 20 if major * 10 + minor >= 2 else 16  # version 0.2 widened the count of images seen
    if (size := path.stat().st_size) != header + 4 * needed:
        raise ValueError(
            f"{path} holds {max(size - header, 0) // 4:,} numbers, but the cfg needs {needed:,}. "
            "It is truncated, or belongs to another cfg."
        )
    values = torch.from_numpy(np.fromfile(path, "<f4", offset=header))
    if not values.isfinite().all():
        raise ValueError(f"{path} holds numbers that are not finite.")
    return values


@torch.no_grad()
def load_weights(model: SingleStageDetector, values: Tensor) -> None:
    """Copy the result of :func:`read_weights` into a detector with a ``DarknetNetwork``."""
    tensors = list(_in_file_order(model))
    for tensor, part in zip(tensors, values.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(part.view_as(tensor))
    if any((value < 0).any() for name, value in model.named_buffers() if "running_var" in name):
        raise ValueError("The weights give negative variances, so they belong to another cfg.")


def _in_file_order(model: SingleStageDetector) -> Iterator[Tensor]:
    levels = {source + 1: level for level, source in enumerate(model.backbone.outputs)}
    for i, layer in enumerate(model.backbone.layers):
        if i in levels:
            yield from _predictions(model.bbox_head, levels[i], "bias")
            yield from _predictions(model.bbox_head, levels[i], "weight")
        elif isinstance(layer, ConvModule):
            if norm := layer.norm:
                yield from (norm.bias, norm.weight, norm.running_mean, norm.running_var)
            else:
                yield layer.conv.bias
            yield layer.conv.weight


def _predictions(head: torch.nn.Module, level: int, name: str) -> Iterator[Tensor]:
    """Yield the parts of a prediction layer's ``bias`` or ``weight``, in the file's order.

    In ``[Gaussian_yolo]``, each of x, y, w and h is followed by its standard deviation.
    """
    outputs = head.get_parameter(f"convs_pred.{level}.{name}")
    if not hasattr(head, "convs_variance"):
        yield outputs
        return
    deviations = head.get_parameter(f"convs_variance.{level}.{name}").split(4)
    for anchor, stds in zip(outputs.chunk(len(deviations)), deviations, strict=True):
        for mean, std in zip(anchor[:4], stds, strict=True):
            yield from (mean, std)
        yield anchor[4:]
