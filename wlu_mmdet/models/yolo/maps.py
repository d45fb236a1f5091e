"""Read single anchors out of a level's output without copying the rest of it."""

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
