"""Read the outputs of single anchors from a level's map, without copying the whole map."""

from functools import partial

import torch
from torch import Tensor


def objectness_logits(pred_map: Tensor, num_shapes: int) -> Tensor:
    """Return the float32 (B, anchors) objectness logits of a (B, shapes * attributes, H, W) map."""
    logits = pred_map.unflatten(1, (num_shapes, -1))[:, :, 4]  # (B, shapes, H, W)
    return logits.permute(0, 2, 3, 1).contiguous().flatten(1).float()


def at_anchors(output_map: Tensor, num_shapes: int, images: Tensor, anchors: Tensor) -> Tensor:
    """Return the float32 (N, attributes) outputs of N anchors.

    Args:
        output_map: (B, num_shapes * attributes, H, W).
        num_shapes: The number of anchors per cell.
        images: (N,) index in the batch.
        anchors: (N,) index in the level.
    """
    by_cell = output_map.permute(0, 2, 3, 1)
    height, width = by_cell.shape[1:3]
    if by_cell.is_contiguous():  # channels-last: copying whole rows is much faster
        rows = images * (height * width * num_shapes) + anchors
        return by_cell.view(-1, by_cell.size(3) // num_shapes).index_select(0, rows).float()
    cells, shapes = anchors // num_shapes, anchors % num_shapes
    by_shape = output_map.unflatten(1, (num_shapes, -1))
    return by_shape[images, shapes, :, cells // width, cells % width].float()


def objectness_and_anchors(
    pred_map: Tensor, num_shapes: int, images: Tensor, anchors: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the results of :func:`objectness_logits` and :func:`at_anchors`.

    One indexing operation reads both, because each such operation allocates a gradient as large
    as the map.
    """
    batch, channels, height, width = pred_map.shape
    cells, attributes = height * width, channels // num_shapes
    arange = partial(torch.arange, device=pred_map.device)
    planes = arange(batch * num_shapes).view(batch, 1, num_shapes) * (attributes * cells)
    firsts = (planes + arange(cells)[:, None]).flatten(1)  # (B, anchors) in the flattened map
    indices = [firsts + 4 * cells, firsts[images, anchors, None] + arange(attributes) * cells]
    values = pred_map.flatten().index_select(0, torch.cat([index.flatten() for index in indices]))
    objectness, rows = values.float().split([index.numel() for index in indices])
    return objectness.view_as(firsts), rows.view(-1, attributes)
