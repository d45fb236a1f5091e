"""Heads that threshold class scores and keep the best ``nms_pre`` on each level."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from mmdet.models import ATSSHead, FCOSHead, GFLHead, RetinaHead, RTMDetHead, RTMDetSepBNHead
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor

from ...ops import box_centres
from ...postprocess import Fields, Frames
from ...postprocess.fields import best_first, every_row, first_of_each, take
from .base import Decoder, decodes, flattened


@decodes(RetinaHead, ATSSHead, FCOSHead, RTMDetHead, RTMDetSepBNHead)
class DenseDecoder(Decoder):
    """For outputs of class maps, box maps and perhaps centerness maps."""

    overrides: ClassVar = dict(nms_pre=-1, clip_unfused=False)

    def __init__(self, head: Any) -> None:
        super().__init__(head)
        if head.cls_out_channels != head.num_classes or hasattr(head.loss_cls, "get_activation"):
            raise TypeError("WLUDetector needs class scores from a sigmoid, not from a softmax.")

    def boxes(self, priors: Tensor, strides: Tensor, predictions: Tensor) -> Tensor:
        """Decode (N, 4) boxes in input pixels from N rows of the box maps."""
        return get_box_tensor(self.head.bbox_coder.decode(priors, predictions))

    def clips(self) -> bool:
        """Whether the stock head clips its candidates to the input."""
        return getattr(self.head.bbox_coder, "clip_border", True)

    def candidates(self, outputs: tuple, frames: Frames, test_cfg: Mapping[str, Any]) -> Fields:
        class_maps, box_maps, *factor_maps = outputs
        shapes, start, levels = self.head.num_base_priors, 0, []
        for level, class_map in enumerate(class_maps):
            scores = flattened([class_map], self.head.num_classes).sigmoid()
            images, anchors, labels = (scores > test_cfg.get("score_thr", 0)).nonzero().unbind(1)
            groups, chosen = images * len(class_maps) + level, scores[images, anchors, labels]
            levels.append(
                dict(images=groups, anchors=anchors + start, labels=labels, scores=chosen)
            )
            start = start + scores.size(1)
        found = {name: torch.cat([level[name] for level in levels]) for name in levels[0]}
        rows = best_first(found, every_row(found))
        found = take(found, first_of_each(found["images"], rows, test_cfg.get("nms_pre", -1)))

        images, anchors = found["images"] // len(class_maps), found.pop("anchors")
        priors, strides = (values.index_select(0, anchors) for values in self.priors(class_maps))
        predictions = flattened(box_maps, int(box_maps[0].size(1)) // shapes)[images, anchors]
        boxes = self.boxes(priors, strides, predictions)
        if self.clips():
            boxes = boxes.relu().minimum(frames.inputs.index_select(0, images))
        for maps in factor_maps:
            found["scores"] = found["scores"] * flattened(maps, 1)[images, anchors, 0].sigmoid()
        origins = box_centres(priors) if priors.size(1) == 4 else priors
        return dict(found, images=images, bboxes=boxes, cells=anchors // shapes, origins=origins)


@decodes(GFLHead)
class GFLDecoder(DenseDecoder):
    """GFL predicts a distribution over each edge's distance, in strides."""

    def boxes(self, priors: Tensor, strides: Tensor, predictions: Tensor) -> Tensor:
        distances = self.head.integral(predictions) * strides
        return self.head.bbox_coder.decode(box_centres(priors), distances)
