"""Assign anchors to ground-truth boxes or to the background.

The result equals that of MMDetection's ``GridAssigner``. But a whole batch is assigned at once,
and without comparing every box with every anchor.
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
    areas: Tensor  # (P,) box area / input area, at most 1
    coordinates: Tensor  # (P, 4) encoded x, y, w, h
    labels: Tensor  # (P,)
    counted: Tensor  # (B, anchors) true where objectness is trained
    stride: int


def require_stock_parts(head: YOLOV3Head) -> None:
    """Raise ``TypeError`` for a custom coder, assigner or sampler, which this package ignores."""
    stock = dict(bbox_coder=YOLOBBoxCoder, assigner=GridAssigner, sampler=PseudoSampler)
    for name, kind in stock.items():
        allowed = (kind, DarknetBBoxCoder)
        if hasattr(head, name) and type(part := getattr(head, name)) not in allowed:
            raise TypeError(f"The {name} must be {kind.__name__}, not {type(part).__name__}.")


def assign_targets(
    head: YOLOV3Head,
    pred_maps: Sequence[Tensor],
    batch_objects: Sequence[InstanceData],
    batch_ignored: Sequence[InstanceData | None],
) -> list[LevelTargets]:
    """Assign the anchors of a batch to ground-truth boxes or to the background.

    Args:
        head: Gives the anchors, the assigner's thresholds and the box coder.
        pred_maps: The (B, C, H, W) output of each level. Only shapes and device are used.
        batch_objects: The ground truth of each image, with ``bboxes`` and ``labels``.
        batch_ignored: The ignore regions of each image. No cell that touches one is background.

    Returns:
        The targets of each level.
    """
    priors = priors_for(head, pred_maps)
    input_size = priors.table[-1, :2] + priors.table[-1, 4]  # the input's w, h
    labels = _padded([objects.labels for objects in batch_objects])
    boxes = _padded([objects.bboxes.float() for objects in batch_objects])
    boxes = _centred_inside(boxes, input_size)
    regions = _padded([part.bboxes.float() if part else boxes[0, :0] for part in batch_ignored])

    responsible = _responsible_anchors(head, pred_maps, priors, boxes)
    matches, background = _assign(head.assigner, priors, boxes, responsible)

    targets = []
    for pred_map, stride, (start, end) in zip(
        pred_maps, head.featmap_strides, pairwise(priors.starts), strict=True
    ):
        level_priors, level_matches = priors.boxes[start:end], matches[:, start:end]
        not_ignored = ~_cells_touch(pred_map.shape[-2:], stride, regions).flatten(1)[..., None]
        negative = background[:, start:end].unflatten(1, (-1, head.num_base_priors)) & not_ignored
        counted = negative.flatten(1) | (level_matches >= 0)

        images, anchors = (level_matches >= 0).nonzero(as_tuple=True)
        objects = (images, level_matches[images, anchors])
        coordinates = head.bbox_coder.encode(level_priors[anchors], boxes[objects], stride)
        areas = (box_sizes(boxes[objects]) / input_size).prod(dim=1).clamp(max=1)
        targets.append(
            LevelTargets(images, anchors, areas, coordinates, labels[objects], counted, stride)
        )
    return targets


def _padded(rows: list[Tensor]) -> Tensor:
    """Stack B tensors of (n, ...) into (B, G, ...) with zeros. G is at least 1."""
    return pad_sequence([*rows, rows[0].new_zeros(1, *rows[0].shape[1:])], batch_first=True)[:-1]


def _centred_inside(boxes: Tensor, input_size: Tensor) -> Tensor:
    """Clip boxes whose centre is outside the input. Set a box to zero if nothing is left of it."""

    def has_cell(boxes: Tensor) -> Tensor:
        centres = box_centres(boxes)
        return ((centres >= 0) & (centres < input_size)).all(dim=2, keepdim=True)

    boxes = torch.where(has_cell(boxes), boxes, boxes.relu().minimum(input_size.repeat(2)))
    usable = has_cell(boxes) & (box_sizes(boxes) > 0).all(dim=2, keepdim=True)
    return torch.where(usable, boxes, 0)


def _responsible_anchors(
    head: YOLOV3Head, pred_maps: Sequence[Tensor], priors: Priors, boxes: Tensor
) -> Tensor:
    """Return (B, G, S) indices of the anchors in the cells with a box's centre; -1 for padding."""
    shapes = torch.arange(head.num_base_priors, device=boxes.device)
    centres, levels = box_centres(boxes), []
    for level, stride in enumerate(head.featmap_strides):
        columns, rows = (centres / stride).long().unbind(2)
        cells = rows * pred_maps[level].size(-1) + columns
        levels.append(priors.starts[level] + cells[..., None] * len(shapes) + shapes)
    is_object = box_sizes(boxes)[..., :1] > 0
    return torch.where(is_object, torch.cat(levels, dim=2), -1)


def _assign(
    assigner: GridAssigner, priors: Priors, boxes: Tensor, responsible: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the (B, A) index of each anchor's box or -1, and a (B, A) mask of the background."""
    batch, count, negative = len(boxes), len(priors.boxes), assigner.neg_iou_thr
    low, high = negative if isinstance(negative, Sequence) else (-1, negative)
    # Skip IoUs that are below all thresholds and below the box's best responsible anchor.
    best_responsible = box_iou(boxes[:, :, None], priors.boxes[responsible]).amax(dim=2)
    lowest_threshold = min(high if low < 0 else low, assigner.pos_iou_thr)
    pairs = find_overlaps(priors, boxes, best_responsible.clamp(max=lowest_threshold))

    max_ious = _largest(pairs.ious, pairs.anchors, batch * count).view(batch, count)
    is_empty = (responsible < 0).flatten(1).all(dim=1, keepdim=True)
    background = ((max_ious > low) & (max_ious <= high)) | is_empty

    columns = responsible.flatten(1) % (count + 1)  # the padding's -1 goes to a spare last column
    is_responsible = max_ious.new_zeros(batch, count + 1).scatter_(1, columns, 1)[:, :-1].flatten()
    pairs = pairs._replace(ious=pairs.ious * is_responsible[pairs.anchors])
    matches = _match(assigner, pairs, max_ious.flatten(), batch * boxes.size(1))
    return torch.where(matches >= 0, matches % boxes.size(1), -1).view(batch, count), background


def _match(assigner: GridAssigner, pairs: Overlaps, max_ious: Tensor, num_objects: int) -> Tensor:
    """Return the (B * A,) index of each anchor's ground-truth box, or -1.

    ``max_ious`` is the (B * A,) highest IoU of each anchor, and ``num_objects`` is B * G.
    """
    objects, anchors, ious = pairs
    nearest = (ious == max_ious[anchors]) & (ious > assigner.pos_iou_thr)
    negated = torch.where(nearest, -objects, -num_objects)  # so that the first box wins a tie
    matches = -_largest(negated, anchors, len(max_ious), -num_objects)

    # Each box also claims its best anchor. If two boxes claim one anchor, the later box wins.
    claims = ious == _largest(ious, objects, num_objects)[objects]
    claims &= ious > max(assigner.min_pos_iou, 0)
    if not assigner.gt_max_assign_all:
        earliness = torch.where(claims, len(max_ious) - anchors, 0)
        claims &= earliness == _largest(earliness, objects, num_objects)[objects]
    claimed = _largest(torch.where(claims, objects, -1), anchors, len(max_ious), -1)
    return torch.where((claimed >= 0) | (matches == num_objects), claimed, matches)


def _largest(values: Tensor, groups: Tensor, count: int, initial: int = 0) -> Tensor:
    """Return the (count,) maximum of ``initial`` and the values in each group."""
    narrow = values if values.is_floating_point() else values.int()  # no int64 on Apple silicon
    largest = narrow.new_full((count,), initial).scatter_reduce_(0, groups, narrow, "amax")
    return largest.to(values.dtype)


def _cells_touch(grid: Sequence[int], stride: int, regions: Tensor) -> Tensor:
    """Return a (B, H, W) mask of the cells that overlap any of the (B, R, 4) regions."""
    x1, y1, x2, y2 = (regions / stride)[..., None].unbind(2)  # (B, R, 1)
    rows, columns = (torch.arange(count, device=regions.device) for count in grid)
    in_rows, in_columns = (rows < y2) & (rows + 1 > y1), (columns < x2) & (columns + 1 > x1)
    return in_rows.float().mT @ in_columns.float() > 0
