"""Heads that threshold class scores and keep the best ``nms_pre`` on each level."""

from typing import Any

import torch
from mmdet.models import ATSSHead, FCOSHead, GFLHead, RetinaHead, RTMDetHead, RTMDetSepBNHead
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor

from ...core.boxes import box_centres
from ...core.table import first_of_each
from ...postprocess import BoxTable, ImageSizes, PostProcessor
from .base import Decoder, decodes, flattened


@decodes(RetinaHead, ATSSHead, FCOSHead, RTMDetHead, RTMDetSepBNHead)
class DenseDecoder(Decoder):
    """For outputs of class maps, box maps and perhaps centerness maps."""

    skip = frozenset({"nms_pre", "clip"})

    @staticmethod
    def accepts(head: Any) -> bool:
        """Whether the class scores come from a sigmoid."""
        own_activation = hasattr(head.loss_cls, "get_activation")
        return head.cls_out_channels == head.num_classes and not own_activation

    def boxes(self, priors: Tensor, strides: Tensor, predictions: Tensor) -> Tensor:
        """Decode (N, 4) boxes in input pixels from N rows of the box maps."""
        return get_box_tensor(self.head.bbox_coder.decode(priors, predictions))

    def clips(self) -> bool:
        """Whether the stock head clips its candidates to the input."""
        return getattr(self.head.bbox_coder, "clip_border", True)

    def candidates(self, outputs: tuple, sizes: ImageSizes, test_cfg: PostProcessor) -> BoxTable:
        class_maps, box_maps, *factor_maps = outputs
        per_cell, start, parts = self.head.num_base_priors, 0, []
        for level, class_map in enumerate(class_maps):
            level_scores = flattened([class_map], self.head.num_classes).sigmoid()
            images, anchors, labels = (level_scores > test_cfg.score_thr).nonzero().unbind(1)
            scores, groups = level_scores[images, anchors, labels], images * len(class_maps) + level
            parts.append((groups, images, anchors + start, scores, labels))
            start = start + level_scores.size(1)
        groups, *columns = map(torch.cat, zip(*parts, strict=True))

        # Keep the best `nms_pre` of each level of each image.
        rows = columns[2].argsort(descending=True, stable=True)
        rows = rows.index_select(0, groups.index_select(0, rows).argsort(stable=True))
        rows = first_of_each(groups, rows, test_cfg.nms_pre)
        images, anchors, scores, labels = (column.index_select(0, rows) for column in columns)

        priors, strides = (values.index_select(0, anchors) for values in self.priors(class_maps))
        predictions = flattened(box_maps, int(box_maps[0].size(1)) // per_cell)[images, anchors]
        boxes = self.boxes(priors, strides, predictions)
        if self.clips():
            boxes = boxes.relu().minimum(sizes.inputs.index_select(0, images))
        for maps in factor_maps:
            scores = scores * flattened(maps, 1)[images, anchors, 0].sigmoid()
        origins = box_centres(priors) if priors.size(1) == 4 else priors
        return BoxTable(images, boxes, scores, labels, anchors // per_cell, origins)


@decodes(GFLHead)
class GFLDecoder(DenseDecoder):
    """GFL predicts a distribution over each edge's distance, in strides."""

    def boxes(self, priors: Tensor, strides: Tensor, predictions: Tensor) -> Tensor:
        distances = self.head.integral(predictions) * strides
        return self.head.bbox_coder.decode(box_centres(priors), distances)
