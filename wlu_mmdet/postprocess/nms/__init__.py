"""Per-class NMS that also says which survivor suppressed each box.

mmcv's kernels know no classes, so each class is moved to a place of its own. That rounds the
coordinates, which can tip an IoU over the threshold, so both backends check mmcv's answer against
the true boxes and mend it.
"""

import torch
from torch import Tensor

from ...engine.install import ops_device
from . import accelerator, cpu


def nms_groups(boxes: Tensor, labels: Tensor, iou_threshold: float) -> tuple[Tensor, Tensor]:
    """Find the survivor of per-class NMS that each box belongs to.

    A box is suppressed by the first survivor of its class whose IoU with it is strictly above
    the threshold.

    Args:
        boxes: (N, 4), finite, float32, best first within a class. Order settles tied scores.
        labels: (N,) integers.

    Returns:
        The (N,) index of the survivor that suppresses each box, and their (N,) IoU. A survivor
        has its own index, and an IoU of 1.

    >>> boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 9], [0, 0, 10, 9]])
    >>> nms_groups(boxes, torch.tensor([0, 0, 1]), 0.5)
    (tensor([0, 0, 2]), tensor([1.0000, 0.9000, 1.0000]))
    """
    if not len(boxes):
        return torch.zeros_like(labels, dtype=torch.long), boxes.new_zeros(0)
    if ops_device(boxes.device).type != "cpu":
        return accelerator.nms_groups(boxes.detach(), labels, iou_threshold)
    leaders, ious = cpu.nms_groups(boxes.detach().cpu(), labels.cpu(), iou_threshold)
    return leaders.to(boxes.device), ious.to(boxes.device)
