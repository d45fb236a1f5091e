"""From the head's logits to variances, and from those to pixels."""

import math

from torch import Tensor
from torch.nn.functional import logsigmoid

from ...core.boxes import box_sizes, per_edge
from ..likelihood import lower_bound

# A standard deviation of 1% of a cell or of the box's size, which is finer than labels are.
# It also bounds the gradients that reach half-precision layers.
MIN_VARIANCE = 1e-4


def logits_to_variances(logits: Tensor) -> Tensor:
    """Return float32 variances in [``MIN_VARIANCE``, 1]. One at the floor can still rise."""
    floor = math.log(MIN_VARIANCE / (1 - MIN_VARIANCE))
    return lower_bound(logits.float(), floor).sigmoid()


def std_logits_to_variance_logits(logits: Tensor) -> Tensor:
    """Return the float32 logits whose sigmoids are the squares of these logits' sigmoids."""
    logits = logits.float()
    return logits + logsigmoid(logits) - logits.sigmoid().log1p()


def variances_to_edge_stds(variances: Tensor, boxes: Tensor, strides: Tensor) -> Tensor:
    """Propagate variances of YOLO's encoded coordinates to box edges, to first order.

    An edge is ``centre ± size / 2``. The centre moves by one stride per unit of x, and the size
    by itself per unit of w. The two are modelled as independent, so opposite edges are equal.

    Args:
        variances: (N, 4), of the encoded x, y, w, h.
        boxes: (N, 4), decoded, in input pixels.
        strides: (N, 1), of the levels that predicted them.

    Returns:
        (N, 4) standard deviations of x1, y1, x2, y2, in input pixels.
    """
    of_centres = variances[:, :2] * strides.square()
    of_half_sizes = variances[:, 2:] * (box_sizes(boxes) / 2).square()
    return per_edge((of_centres + of_half_sizes).sqrt())
