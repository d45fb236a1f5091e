"""Which anchors learn an object, and which learn background."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from mmdet.models import YOLOV3Head
from mmengine.structures import InstanceData
from torch import Tensor


class LevelTargets(NamedTuple):
    """One level's targets for a batch, with P positive anchors."""

    images: Tensor  # (P,) index in the batch
    anchors: Tensor  # (P,) index in the level
    coordinates: Tensor  # (P, 4) encoded x, y, w, h
    labels: Tensor  # (P,)
    counted: Tensor  # (B, anchors) true where objectness is trained


def assign_targets(
    head: YOLOV3Head,
    pred_maps: Sequence[Tensor],
    batch_objects: Sequence[InstanceData],
    batch_ignored: Sequence[InstanceData | None],
) -> list[LevelTargets]:
    """Apply the head's own assigner, sampler and coder, and return the targets of each level."""
    device = pred_maps[0].device
    grids = [pred_map.shape[-2:] for pred_map in pred_maps]
    level_priors = head.prior_generator.grid_priors(grids, device=device)
    priors = torch.cat(level_priors)
    sizes = [len(level) for level in level_priors]
    strides = torch.cat(
        [priors.new_full((size, 1), s) for size, s in zip(sizes, head.featmap_strides, strict=True)]
    )
    extent = priors.new_tensor(grids[-1][::-1]) * head.featmap_strides[-1]  # the input's w, h

    # Objects are numbered through the batch, and -1 marks anchors without one.
    matches = torch.full((len(batch_objects), len(priors)), -1, device=device)
    counted = torch.zeros_like(matches, dtype=torch.bool)
    batch_objects = [_centred_inside(objects, extent) for objects in batch_objects]
    numbered = 0
    for image, (objects, ignored) in enumerate(zip(batch_objects, batch_ignored, strict=True)):
        flags = torch.cat(head.responsible_flags(grids, objects.bboxes, device))
        anchors = InstanceData(priors=priors, responsible_flags=flags)
        sample = head.sampler.sample(head.assigner.assign(anchors, objects), anchors, objects)
        counted[image, sample.neg_inds] = True
        if ignored:
            counted[image] &= ~_cells_touch(priors, strides, ignored.bboxes)
        counted[image, sample.pos_inds] = True
        matches[image, sample.pos_inds] = sample.pos_assigned_gt_inds + numbered
        numbered += len(objects)

    everything = InstanceData.cat(batch_objects)
    targets = []
    for level, (level_matches, level_counted) in enumerate(
        zip(matches.split(sizes, dim=1), counted.split(sizes, dim=1), strict=True)
    ):
        images, anchors = (level_matches >= 0).nonzero(as_tuple=True)
        matched = everything[level_matches[images, anchors]]
        coordinates = head.bbox_coder.encode(
            level_priors[level][anchors], matched.bboxes, head.featmap_strides[level]
        )
        targets.append(LevelTargets(images, anchors, coordinates, matched.labels, level_counted))
    return targets


def _centred_inside(objects: InstanceData, extent: Tensor) -> InstanceData:
    """Cut objects whose centre is in no cell down to their visible part, if they have one."""

    def has_cell(boxes: Tensor) -> Tensor:
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        return ((centres >= 0) & (centres < extent)).all(dim=1)

    boxes = objects.bboxes.float()
    visible = boxes.clamp(min=0).minimum(extent.repeat(2))
    boxes = torch.where(has_cell(boxes)[:, None], boxes, visible)
    usable = has_cell(boxes) & (boxes[:, 2:] > boxes[:, :2]).all(dim=1)
    return InstanceData(bboxes=boxes[usable], labels=objects.labels[usable])


def _cells_touch(priors: Tensor, strides: Tensor, regions: Tensor) -> Tensor:
    """Mark the anchors that an object centred in one of the regions could be assigned to."""
    centres = (priors[:, :2] + priors[:, 2:]) / 2
    starts, ends = (centres - strides / 2)[:, None], (centres + strides / 2)[:, None]
    overlaps = (starts < regions[:, 2:]) & (ends > regions[:, :2])  # (anchors, regions, 2)
    return overlaps.all(dim=2).any(dim=1)
