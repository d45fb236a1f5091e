"""Pure tensor functions. Boxes are (x1, y1, x2, y2) throughout."""

from .fusion import fuse_groups, nms_groups
from .likelihood import gaussian_log_density, lower_bound, nll_tanh
from .variances import logits_to_variances, variances_to_edge_stds

__all__ = [
    "fuse_groups",
    "gaussian_log_density",
    "logits_to_variances",
    "lower_bound",
    "nll_tanh",
    "nms_groups",
    "variances_to_edge_stds",
]
