"""Average each group of boxes."""

import torch
from torch import Tensor


def group_means(values: Tensor, leaders: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Average K quantities of each edge over each group.

    Args:
        values: (N, K, 4).
        leaders: (N,), from :func:`nms_groups`.
        weights: (N, 1), or (N, 4) to weigh each edge apart. Not negative.

    Returns:
        The (N, K, 4) weighted means and the (N, 4) total weights, in the rows of the leaders.
        The other rows, and the means of a group without weight, are zero.
    """
    weights = weights.expand(-1, 4)[:, None]
    terms = torch.cat([values * weights, weights], dim=1)
    sums = torch.zeros_like(terms).index_add(0, leaders, terms)
    return sums[:, :-1] / sums[:, -1:].clamp(min=1e-37), sums[:, -1]
