"""Read single anchors out of a level's output without copying the rest of it."""

from functools import partial

import torch
from torch import Tensor


def objectness_logits(pred_map: Tensor, num_shapes: int) -> Tensor:
    """(B, shapes * attributes, H, W) -> (B, anchors), in float32."""
    logits = pred_map.unflatten(1, (num_shapes, -1))[:, :, 4]  # (B, shapes, H, W)
    return logits.permute(0, 2, 3, 1).contiguous().flatten(1).float()


def at_anchors(output_map: Tensor, num_shapes: int, images: Tensor, anchors: Tensor) -> Tensor:
    """(B, shapes * attributes, H, W) -> (N, attributes) at N (image, anchor) pairs, in float32."""
    by_cell = output_map.permute(0, 2, 3, 1)
    height, width = by_cell.shape[1:3]
    if by_cell.is_contiguous():  # in channels-last, where whole rows copy far faster
        rows = images * (height * width * num_shapes) + anchors
        return by_cell.view(-1, by_cell.size(3) // num_shapes).index_select(0, rows).float()
    cells, shapes = anchors // num_shapes, anchors % num_shapes
    by_shape = output_map.unflatten(1, (num_shapes, -1))
    return by_shape[images, shapes, :, cells // width, cells % width].float()


def objectness_and_anchors(
    pred_map: Tensor, num_shapes: int, images: Tensor, anchors: Tensor
) -> tuple[Tensor, Tensor]:
    """Give both of the above in one read: the gradient of each read is as large as the map."""
    batch, channels, height, width = pred_map.shape
    cells, attributes = height * width, channels // num_shapes
    arange = partial(torch.arange, device=pred_map.device)
    planes = arange(batch * num_shapes).view(batch, 1, num_shapes) * (attributes * cells)
    firsts = (planes + arange(cells)[:, None]).flatten(1)  # (B, anchors) in the flattened map
    wanted = [firsts + 4 * cells, firsts[images, anchors, None] + arange(attributes) * cells]
    values = pred_map.flatten().index_select(0, torch.cat([each.flatten() for each in wanted]))
    objectness, rows = values.float().split([each.numel() for each in wanted])
    return objectness.view_as(firsts), rows.view(-1, attributes)
