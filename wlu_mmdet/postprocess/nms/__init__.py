"""Per-class non-maximum suppression (NMS) that also says which survivor suppressed each box."""

import functools
import warnings

import torch
from mmcv.ops import nms
from torch import Tensor

from ...core.paths import install_advice
from . import cpu, gpu


def nms_leaders(boxes: Tensor, labels: Tensor, iou_threshold: float) -> Tensor:
    """Find the survivor of per-class NMS that each box belongs to.

    A box is suppressed by the first survivor of its class whose IoU with it is strictly above
    the threshold.

    Args:
        boxes: (N, 4), finite, float32, best first within a class. The order settles tied scores.
        labels: (N,) integers.

    Returns:
        The (N,) index of the survivor that suppresses each box. A survivor has its own index.

    >>> boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 9], [0, 0, 10, 9]])
    >>> nms_leaders(boxes, torch.tensor([0, 0, 1]), 0.5)
    tensor([0, 0, 2])
    """
    if not len(boxes):
        return torch.zeros_like(labels, dtype=torch.long)
    if ops_device(boxes.device).type != "cpu":
        return gpu.find_leaders(boxes.detach(), labels, iou_threshold)
    return cpu.find_leaders(boxes.detach().cpu(), labels.cpu(), iou_threshold).to(boxes.device)


@functools.cache
def ops_device(device: torch.device) -> torch.device:
    """Return ``device`` if mmcv has kernels for it, and else the CPU.

    mmcv has none for Apple silicon, nor for CUDA if it was built without nvcc.
    """
    try:
        nms(torch.ones(1, 4, device=device), torch.ones(1, device=device), 0.5)
    except RuntimeError as error:
        if "implementation for device" not in str(error):
            raise
        if device.type == "cuda":
            missing = "mmcv has no CUDA ops, so NMS runs on the CPU. They need nvcc."
            warnings.warn(f"{missing} {install_advice()}", stacklevel=1)
        return torch.device("cpu")
    return device
