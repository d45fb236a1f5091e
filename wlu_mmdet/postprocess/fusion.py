"""Average each group of boxes."""

from collections.abc import Sequence

import torch
from torch import Tensor


def group_means(
    values: Sequence[Tensor], weights: Tensor, leaders: Tensor, survivors: Tensor
) -> tuple[Sequence[Tensor], Tensor]:
    """Average quantities of each edge over each group.

    Args:
        values: Each (N, 4).
        weights: (N, 1), or (N, 4) to weigh each edge apart. Not negative.
        leaders: (N,), from :func:`nms_groups`.
        survivors: (S,) the rows that lead the wanted groups.

    Returns:
        An (S, 4) weighted mean of each value, and the (S, 4) total weights. The means of a group
        without weight are zero.
    """
    weights = weights.expand(-1, 4).contiguous()
    terms = torch.cat([weights, *(each * weights for each in values)], dim=1)
    sums = torch.zeros_like(terms).index_add_(0, leaders, terms).index_select(0, survivors)
    totals, *others = sums.split(4, dim=1)
    divisors = totals.clamp(min=1e-37)
    return [each / divisors for each in others], totals
