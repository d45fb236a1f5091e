"""The decoder for YOLOX."""

import torch
from mmdet.models import YOLOXHead

from ...postprocess import BoxTable, ImageSizes, PostProcessor
from .base import Decoder, decodes, flattened


@decodes(YOLOXHead)
class YOLOXDecoder(Decoder):
    """Keeps only the best class of each cell. Like the stock head, it has no limit on boxes."""

    skip = frozenset({"nms_pre", "max_per_img", "min_bbox_size", "clip"})

    def candidates(self, outputs: tuple, sizes: ImageSizes, test_cfg: PostProcessor) -> BoxTable:
        """Return the cells whose objectness * best class score is at least ``score_thr``."""
        class_maps, box_maps, objectness_maps = outputs
        logits, labels = flattened(class_maps, self.head.num_classes).max(dim=2)
        objectness = flattened(objectness_maps, 1)[..., 0].sigmoid()
        scores = logits.sigmoid() * objectness
        images, cells = (scores >= test_cfg.score_thr).nonzero().unbind(1)
        origins, strides = (values.index_select(0, cells) for values in self.priors(class_maps))
        predictions = flattened(box_maps, 4)[images, cells]
        centres = origins + predictions[:, :2] * strides
        half_sizes = predictions[:, 2:].exp() * strides / 2
        return BoxTable(
            images=images,
            bboxes=torch.cat([centres - half_sizes, centres + half_sizes], dim=1),
            scores=scores[images, cells],
            labels=labels[images, cells],
            objectness=objectness[images, cells],
            cells=cells,
            origins=origins,
        )
