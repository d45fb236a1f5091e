"""Pure tensor functions. Boxes are (x1, y1, x2, y2) throughout."""

from .boxes import (
    border_margins,
    box_centres,
    box_sizes,
    edge_sizes,
    outwards,
    paired_iou,
    per_edge,
)
from .fusion import group_means
from .likelihood import (
    gaussian_log_density,
    kl_smooth_l1,
    laplace_log_density,
    lower_bound,
    nll_tanh,
    standardised_pull,
)
from .nms import nms_groups
from .variances import logits_to_variances, variances_to_edge_stds

__all__ = [
    "border_margins",
    "box_centres",
    "box_sizes",
    "edge_sizes",
    "gaussian_log_density",
    "group_means",
    "kl_smooth_l1",
    "laplace_log_density",
    "logits_to_variances",
    "lower_bound",
    "nll_tanh",
    "nms_groups",
    "outwards",
    "paired_iou",
    "per_edge",
    "standardised_pull",
    "variances_to_edge_stds",
]
