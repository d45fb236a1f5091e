"""Average each group of boxes."""

import torch
from torch import Tensor


def fuse_groups(boxes: Tensor, leaders: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Move each group's leader to the weighted mean of the group.

    Args:
        boxes: (N, 4).
        leaders: (N,), from :func:`nms_groups`.
        weights: (N, 1), or (N, 4) to weigh each edge apart. Not negative.

    Returns:
        The (N, 4) boxes, and the (N, 4) weighted standard deviations of their groups' edges.
        A box that leads nobody else, or a group without weight, is returned exactly.
    """
    offsets = boxes - boxes.index_select(0, leaders)
    pulls = weights * offsets
    terms = torch.cat([pulls, pulls * offsets, weights], dim=1)
    sums = torch.zeros_like(terms).index_add(0, leaders, terms)
    totals = sums[:, 8:].clamp(min=1e-37)
    shifts = sums[:, :4] / totals
    return boxes + shifts, (sums[:, 4:8] / totals - shifts * shifts).relu().sqrt()
