"""Decoders for heads that threshold class scores and keep the top ``nms_pre`` of each level."""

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
    """Decoder for heads that output class maps, box maps and, optionally, centerness maps."""

    skip = frozenset({"nms_pre", "clip"})

    @staticmethod
    def accepts(head: Any) -> bool:
        """Return whether the head's class scores come from a sigmoid."""
        custom_activation = hasattr(head.loss_cls, "get_activation")
        return head.cls_out_channels == head.num_classes and not custom_activation

    def boxes(self, priors: Tensor, strides: Tensor, predictions: Tensor) -> Tensor:
        """Return (N, 4) boxes in input pixels.

        Args:
            priors: (N, 4) anchors or (N, 2) points.
            strides: (N, 1).
            predictions: (N, C) the values of the box maps at these priors.
        """
        return get_box_tensor(self.head.bbox_coder.decode(priors, predictions))

    def clips(self) -> bool:
        """Return whether the stock head clips its candidates to the input image."""
        return getattr(self.head.bbox_coder, "clip_border", True)

    def candidates(self, outputs: tuple, sizes: ImageSizes, test_cfg: PostProcessor) -> BoxTable:
        """Return the top ``nms_pre`` (anchor, class) pairs above ``score_thr`` of each level."""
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
    """Decoder for GFL, which predicts a distribution over each edge's distance, in strides."""

    def boxes(self, priors: Tensor, strides: Tensor, predictions: Tensor) -> Tensor:
        """Return (N, 4) boxes in input pixels, from the means of the predicted distributions."""
        distances = self.head.integral(predictions) * strides
        return self.head.bbox_coder.decode(box_centres(priors), distances)
