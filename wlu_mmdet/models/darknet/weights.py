"""Read a Darknet ``.weights`` file."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from mmcv.cnn import ConvModule
from mmdet.models import SingleStageDetector
from torch import Tensor


@torch.no_grad()
def load_weights(model: SingleStageDetector, path: Path) -> None:
    """Fill a detector with a ``DarknetNetwork``. Raise ``ValueError`` unless the file fits."""
    tensors = list(_in_file_order(model))
    needed = sum(tensor.numel() for tensor in tensors)
    major, minor = np.pad(np.fromfile(path, "<i4", 2), (0, 2))[:2].tolist()
    header = 20 if major * 10 + minor >= 2 else 16  # version 0.2 widened the count of images seen
    if (size := path.stat().st_size) != header + 4 * needed:
        raise ValueError(
            f"{path} holds {max(size - header, 0) // 4:,} numbers, but the cfg needs {needed:,}. "
            "It is cut short, or belongs to another cfg."
        )
    values = torch.from_numpy(np.fromfile(path, "<f4", offset=header))
    if not values.isfinite().all():
        raise ValueError(f"{path} holds numbers that are not finite.")
    for tensor, part in zip(tensors, values.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(part.view_as(tensor))
    if any((value < 0).any() for name, value in model.named_buffers() if "running_var" in name):
        raise ValueError(f"{path} gives negative variances, so it belongs to another cfg.")


def _in_file_order(model: SingleStageDetector) -> Iterator[Tensor]:
    sources = (source + 1 for source in model.backbone.outputs)
    predictions = dict(zip(sources, model.bbox_head.convs_pred, strict=True))
    for i, layer in enumerate(model.backbone.layers):
        if i in predictions:
            yield from (predictions[i].bias, predictions[i].weight)
        elif isinstance(layer, ConvModule):
            if norm := layer.norm:
                yield from (norm.bias, norm.weight, norm.running_mean, norm.running_var)
            else:
                yield layer.conv.bias
            yield layer.conv.weight
