"""YOLOX gives each cell its best class alone, and has no limit on the number of boxes."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from mmdet.models import YOLOXHead

from ...postprocess import Fields, Frames
from .base import Decoder, decodes, flattened


@decodes(YOLOXHead)
class YOLOXDecoder(Decoder):
    overrides: ClassVar = dict(nms_pre=-1, max_per_img=-1, min_bbox_size=-1, clip_unfused=False)

    def candidates(self, outputs: tuple, frames: Frames, test_cfg: Mapping[str, Any]) -> Fields:
        class_maps, box_maps, objectness_maps = outputs
        logits, labels = flattened(class_maps, self.head.num_classes).max(dim=2)
        scores = logits.sigmoid() * flattened(objectness_maps, 1)[..., 0].sigmoid()
        images, cells = (scores >= test_cfg.get("score_thr", 0)).nonzero().unbind(1)
        origins, strides = (values.index_select(0, cells) for values in self.priors(class_maps))
        predictions = flattened(box_maps, 4)[images, cells]
        centres, halves = (
            origins + predictions[:, :2] * strides,
            predictions[:, 2:].exp() * strides / 2,
        )
        return dict(
            images=images,
            bboxes=torch.cat([centres - halves, centres + halves], dim=1),
            scores=scores[images, cells],
            labels=labels[images, cells],
            cells=cells,
            origins=origins,
        )
