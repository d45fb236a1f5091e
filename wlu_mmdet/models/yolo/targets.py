"""Which anchors learn an object, and which learn background.

This gives what MMDetection's ``GridAssigner`` gives, but for a whole batch at once, and without
comparing every object with every anchor.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from mmdet.models import YOLOV3Head
from mmdet.models.task_modules import GridAssigner, PseudoSampler, YOLOBBoxCoder
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...ops import box_centres, box_sizes, paired_iou
from .priors import Priors, priors_for

_MAX_PAIRS = 2**24  # IoUs at once; only images with hundreds of objects reach it


class LevelTargets(NamedTuple):
    """One level's targets for a batch, with P positive anchors."""

    images: Tensor  # (P,) index in the batch
    anchors: Tensor  # (P,) index in the level
    areas: Tensor  # (P,) as a share of the input, at most 1
    coordinates: Tensor  # (P, 4) encoded x, y, w, h
    labels: Tensor  # (P,)
    counted: Tensor  # (B, anchors) true where objectness is trained


def require_stock_parts(head: YOLOV3Head) -> None:
    """Raise ``TypeError`` for a coder, assigner or sampler that we would pass over in silence."""
    stock = dict(bbox_coder=YOLOBBoxCoder, assigner=GridAssigner, sampler=PseudoSampler)
    for name, kind in stock.items():
        if hasattr(head, name) and type(part := getattr(head, name)) is not kind:
            raise TypeError(f"The {name} must be {kind.__name__}, not {type(part).__name__}.")


def assign_targets(
    head: YOLOV3Head,
    pred_maps: Sequence[Tensor],
    batch_objects: Sequence[InstanceData],
    batch_ignored: Sequence[InstanceData | None],
) -> list[LevelTargets]:
    """Return the targets of each level."""
    priors = priors_for(head, pred_maps)
    extent = priors.table[-1, :2] + priors.table[-1, 4]  # the input's w, h
    labels = _padded([objects.labels for objects in batch_objects])
    boxes = _centred_inside(_padded([objects.bboxes.float() for objects in batch_objects]), extent)
    regions = _padded([part.bboxes.float() if part else boxes[0, :0] for part in batch_ignored])

    own = _own_anchors(head, pred_maps, priors, boxes)
    step = max(_MAX_PAIRS // (boxes.size(1) * own.size(1)), 1)
    parts = zip(boxes.split(step), own.split(step), strict=True)
    matches = torch.cat([_match(head.assigner, priors, *part) for part in parts])

    targets = []
    for pred_map, stride, (start, end) in zip(
        pred_maps, head.featmap_strides, pairwise(priors.starts), strict=True
    ):
        level_priors, level_matches = priors.boxes[start:end], matches[:, start:end]
        grid = level_priors.view(*pred_map.shape[-2:], -1, 4)
        counted = _background(grid, boxes, head.assigner.neg_iou_thr)
        counted &= ~_cells_touch(grid, stride, regions)[..., None]
        counted = counted.flatten(1) | (level_matches >= 0)

        images, anchors = (level_matches >= 0).nonzero(as_tuple=True)
        objects = (images, level_matches[images, anchors])
        coordinates = head.bbox_coder.encode(level_priors[anchors], boxes[objects], stride)
        areas = (box_sizes(boxes[objects]) / extent).prod(dim=1).clamp(max=1)
        targets.append(LevelTargets(images, anchors, areas, coordinates, labels[objects], counted))
    return targets


def _padded(rows: list[Tensor]) -> Tensor:
    """Stack B tensors of (n, ...) into (B, G, ...) with zeros. G is at least 1."""
    return pad_sequence([*rows, rows[0].new_zeros(1, *rows[0].shape[1:])], batch_first=True)[:-1]


def _centred_inside(boxes: Tensor, extent: Tensor) -> Tensor:
    """Cut boxes whose centre is in no cell to their visible part, and zero those without one."""

    def has_cell(boxes: Tensor) -> Tensor:
        centres = box_centres(boxes)
        return ((centres >= 0) & (centres < extent)).all(dim=2, keepdim=True)

    boxes = torch.where(has_cell(boxes), boxes, boxes.relu().minimum(extent.repeat(2)))
    usable = has_cell(boxes) & (box_sizes(boxes) > 0).all(dim=2, keepdim=True)
    return torch.where(usable, boxes, 0)


def _own_anchors(
    head: YOLOV3Head, pred_maps: Sequence[Tensor], priors: Priors, boxes: Tensor
) -> Tensor:
    """Index, as (B, G * anchors per object), the anchors of the cells that hold a box's centre."""
    shapes = torch.arange(head.num_base_priors, device=boxes.device)
    centres, levels = box_centres(boxes), []
    for level, stride in enumerate(head.featmap_strides):
        columns, rows = (centres / stride).long().unbind(2)
        cells = rows * pred_maps[level].size(-1) + columns
        levels.append(priors.starts[level] + cells[..., None] * len(shapes) + shapes)
    is_object = box_sizes(boxes)[..., :1] > 0
    return torch.where(is_object, torch.cat(levels, dim=2), -1).flatten(1)


def _match(assigner: GridAssigner, priors: Priors, boxes: Tensor, own: Tensor) -> Tensor:
    """Return (B, A): the object that each anchor learns, or -1."""
    anchors = priors.boxes[own] * (own >= 0)[..., None]
    ious = paired_iou(boxes[:, :, None], anchors[:, None])  # (B, G, own)
    nearest_iou, nearest = ious.max(dim=1)
    matches = torch.where(nearest_iou > assigner.pos_iou_thr, nearest, -1)

    # Each object also claims its best anchor, and a later object outbids an earlier one.
    best_iou = ious.amax(dim=2, keepdim=True)
    claims = (ious == best_iou) & (best_iou > max(assigner.min_pos_iou, 0))
    count = len(priors.boxes)
    if not assigner.gt_max_assign_all:
        claims &= own[:, None] == torch.where(claims, own[:, None], count).amin(2, keepdim=True)
    claimed, from_last = claims.flip(1).max(dim=1)
    matches = torch.where(claimed, boxes.size(1) - 1 - from_last, matches)
    spare_column = own % (count + 1)  # which takes the padding's -1
    return own.new_full((len(own), count + 1), -1).scatter_(1, spare_column, matches)[:, :-1]


def _background(grid: Tensor, boxes: Tensor, threshold: float | Sequence[float]) -> Tensor:
    """Mark, as (B, H, W, shapes), the anchors whose best IoU is up to a threshold or in a range."""
    if not isinstance(threshold, Sequence):
        return ~_overlapped(grid, boxes, threshold)
    low, high = (_overlapped(grid, boxes, bound) for bound in threshold)
    return (low & ~high) | (boxes == 0).flatten(1).all(dim=1).view(-1, 1, 1, 1)


def _overlapped(grid: Tensor, boxes: Tensor, threshold: float) -> Tensor:
    """Mark the anchors of a (H, W, shapes, 4) grid that have an IoU above ``threshold``."""
    # Most anchor shapes are too unlike a box to reach it anywhere.
    sizes, shapes = box_sizes(boxes)[:, :, None], box_sizes(grid[0, 0])
    areas = sizes.prod(dim=3) + shapes.prod(dim=1)  # (B, G, shapes)
    most = sizes.minimum(shapes).prod(dim=3) * 1.001  # with room for rounding
    images, objects, kinds = (most > threshold * (areas - most)).nonzero(as_tuple=True)

    # An intersection is a width that depends on the column times a height that depends on the row.
    x1, y1, x2, y2 = boxes[images, objects].unbind(1)
    across, down = grid[0][:, kinds], grid[:, 0][:, kinds]  # (W, pairs, 4) and (H, pairs, 4)
    widths = (across[..., 2].minimum(x2) - across[..., 0].maximum(x1)).relu()
    heights = (down[..., 3].minimum(y2) - down[..., 1].maximum(y1)).relu()
    shared = heights[:, None] * widths  # (H, W, pairs)
    ious = shared / (areas[images, objects, kinds] - shared)
    rows, columns, pairs = (ious > threshold).nonzero(as_tuple=True)
    marks = grid.new_zeros((len(boxes), *grid.shape[:3]), dtype=torch.bool)
    return marks.index_put_((images[pairs], rows, columns, kinds[pairs]), marks.new_ones(()))


def _cells_touch(grid: Tensor, stride: int, regions: Tensor) -> Tensor:
    """Mark, as (B, H, W), the cells that an object centred in one of the regions could lie in."""
    x1, y1, x2, y2 = (regions / stride)[..., None].unbind(2)  # (B, R, 1)
    rows, columns = (torch.arange(count, device=grid.device) for count in grid.shape[:2])
    in_rows, in_columns = (rows < y2) & (rows + 1 > y1), (columns < x2) & (columns + 1 > x1)
    return in_rows.float().mT @ in_columns.float() > 0
