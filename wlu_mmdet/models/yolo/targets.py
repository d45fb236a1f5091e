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

from ...core.boxes import box_centres, box_iou, box_sizes
from .coder import DarknetBBoxCoder
from .overlaps import Overlaps, find_overlaps
from .priors import Priors, priors_for


class LevelTargets(NamedTuple):
    """One level's targets for a batch, with P positive anchors."""

    images: Tensor  # (P,) index in the batch
    anchors: Tensor  # (P,) index in the level
    areas: Tensor  # (P,) as a share of the input, at most 1
    coordinates: Tensor  # (P, 4) encoded x, y, w, h
    labels: Tensor  # (P,)
    counted: Tensor  # (B, anchors) true where objectness is trained
    stride: int


def require_stock_parts(head: YOLOV3Head) -> None:
    """Raise ``TypeError`` for a coder, assigner or sampler that we would pass over in silence."""
    stock = dict(bbox_coder=YOLOBBoxCoder, assigner=GridAssigner, sampler=PseudoSampler)
    for name, kind in stock.items():
        if hasattr(head, name) and type(part := getattr(head, name)) not in (
            kind,
            DarknetBBoxCoder,
        ):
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
    matches, background = _assign(head.assigner, priors, boxes, own)

    targets = []
    for pred_map, stride, (start, end) in zip(
        pred_maps, head.featmap_strides, pairwise(priors.starts), strict=True
    ):
        level_priors, level_matches = priors.boxes[start:end], matches[:, start:end]
        free = ~_cells_touch(pred_map.shape[-2:], stride, regions).flatten(1)[..., None]
        negative = background[:, start:end].unflatten(1, (-1, head.num_base_priors)) & free
        counted = negative.flatten(1) | (level_matches >= 0)

        images, anchors = (level_matches >= 0).nonzero(as_tuple=True)
        objects = (images, level_matches[images, anchors])
        coordinates = head.bbox_coder.encode(level_priors[anchors], boxes[objects], stride)
        areas = (box_sizes(boxes[objects]) / extent).prod(dim=1).clamp(max=1)
        targets.append(
            LevelTargets(images, anchors, areas, coordinates, labels[objects], counted, stride)
        )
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
    """Index, as (B, G, S), the anchors of the cells that hold a box's centre. Padding has -1."""
    shapes = torch.arange(head.num_base_priors, device=boxes.device)
    centres, levels = box_centres(boxes), []
    for level, stride in enumerate(head.featmap_strides):
        columns, rows = (centres / stride).long().unbind(2)
        cells = rows * pred_maps[level].size(-1) + columns
        levels.append(priors.starts[level] + cells[..., None] * len(shapes) + shapes)
    is_object = box_sizes(boxes)[..., :1] > 0
    return torch.where(is_object, torch.cat(levels, dim=2), -1)


def _assign(
    assigner: GridAssigner, priors: Priors, boxes: Tensor, own: Tensor
) -> tuple[Tensor, Tensor]:
    """Return, as (B, A), the object that each anchor learns or -1, and which are background."""
    batch, count, negative = len(boxes), len(priors.boxes), assigner.neg_iou_thr
    low, high = negative if isinstance(negative, Sequence) else (-1, negative)
    # No IoU matters that is below every threshold, and below the object's best own anchor's.
    own_best = box_iou(boxes[:, :, None], priors.boxes[own]).amax(dim=2)
    least = min(high if low < 0 else low, assigner.pos_iou_thr)
    pairs = find_overlaps(priors, boxes, own_best.clamp(max=least))

    best = _largest(pairs.ious, pairs.anchors, batch * count).view(batch, count)
    is_empty = (own < 0).flatten(1).all(dim=1, keepdim=True)
    background = ((best > low) & (best <= high)) | is_empty

    spare_column = own.flatten(1) % (count + 1)  # which takes the padding's -1
    responsible = best.new_zeros(batch, count + 1).scatter_(1, spare_column, 1)[:, :-1].flatten()
    pairs = pairs._replace(ious=pairs.ious * responsible[pairs.anchors])
    matches = _match(assigner, pairs, best.flatten(), batch * boxes.size(1))
    return torch.where(matches >= 0, matches % boxes.size(1), -1).view(batch, count), background


def _match(assigner: GridAssigner, pairs: Overlaps, best: Tensor, total: int) -> Tensor:
    """Give each anchor one of the ``total`` objects, or -1. ``best`` is its highest IoU."""
    objects, anchors, ious = pairs
    nearest = (ious == best[anchors]) & (ious > assigner.pos_iou_thr)
    matches = -_largest(torch.where(nearest, -objects, -total), anchors, len(best), -total)

    # Each object also claims its best anchor, and a later object outbids an earlier one.
    claims = ious == _largest(ious, objects, total)[objects]
    claims &= ious > max(assigner.min_pos_iou, 0)
    if not assigner.gt_max_assign_all:
        earliness = torch.where(claims, len(best) - anchors, 0)
        claims &= earliness == _largest(earliness, objects, total)[objects]
    claimed = _largest(torch.where(claims, objects, -1), anchors, len(best), -1)
    return torch.where((claimed >= 0) | (matches == total), claimed, matches)


def _largest(values: Tensor, groups: Tensor, count: int, least: int = 0) -> Tensor:
    narrow = values if values.is_floating_point() else values.int()  # no int64 on Apple silicon
    largest = narrow.new_full((count,), least).scatter_reduce_(0, groups, narrow, "amax")
    return largest.to(values.dtype)


def _cells_touch(grid: Sequence[int], stride: int, regions: Tensor) -> Tensor:
    """Mark, as (B, H, W), the cells that an object centred in one of the regions could lie in."""
    x1, y1, x2, y2 = (regions / stride)[..., None].unbind(2)  # (B, R, 1)
    rows, columns = (torch.arange(count, device=regions.device) for count in grid)
    in_rows, in_columns = (rows < y2) & (rows + 1 > y1), (columns < x2) & (columns + 1 > x1)
    return in_rows.float().mT @ in_columns.float() > 0
