"""Convert the head's logits to variances, and variances to standard deviations in pixels."""

import math

from torch import Tensor
from torch.nn.functional import logsigmoid

from ...core.boxes import box_sizes, per_edge
from ..likelihood import lower_bound

# A standard deviation of 1% of a cell or of the box's size, which is finer than labels are.
# It also bounds the gradients that reach half-precision layers.
MIN_VARIANCE = 1e-4


def logits_to_variances(logits: Tensor) -> Tensor:
    """Return float32 variances in [``MIN_VARIANCE``, 1]. Gradients can raise a clamped variance."""
    floor = math.log(MIN_VARIANCE / (1 - MIN_VARIANCE))
    return lower_bound(logits.float(), floor).sigmoid()


def std_logits_to_variance_logits(logits: Tensor) -> Tensor:
    """Return float32 logits ``v`` such that ``sigmoid(v) == sigmoid(logits) ** 2``."""
    logits = logits.float()
    return logits + logsigmoid(logits) - logits.sigmoid().log1p()


def variances_to_edge_stds(variances: Tensor, boxes: Tensor, strides: Tensor) -> Tensor:
    """Propagate variances of YOLO's encoded coordinates to box edges, to first order.

    An edge is ``centre ± size / 2``, and centre and size are modelled as independent. So for both
    x1 and x2, variance = stride² * var(x) + (width / 2)² * var(w), and likewise for y1 and y2.

    Args:
        variances: (N, 4) variances of the encoded x, y, w, h.
        boxes: (N, 4) decoded boxes, in input pixels.
        strides: (N, 1) the stride of the level that predicted each box.

    Returns:
        (N, 4) standard deviations of x1, y1, x2, y2, in input pixels.
    """
    centre_variances = variances[:, :2] * strides.square()
    half_size_variances = variances[:, 2:] * (box_sizes(boxes) / 2).square()
    return per_edge((centre_variances + half_size_variances).sqrt())
