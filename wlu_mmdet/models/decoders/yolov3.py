"""YOLOv3's heads. The stock one gets our targets and decoding, without its faults."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmdet.models import YOLOV3Head
from mmdet.models.utils import unpack_gt_instances
from mmdet.structures import SampleList
from torch import Tensor

from ...postprocess import Fields, Frames
from ..yolo.decode import yolo_candidates
from ..yolo.gaussian_head import GaussianYOLOV3Head
from ..yolo.loss import yolo_losses
from ..yolo.targets import require_stock_parts
from ..yolo.untrained import watch_loading
from .base import Decoder, decodes


@decodes(YOLOV3Head)
class YOLOV3Decoder(Decoder):
    def __init__(self, head: YOLOV3Head) -> None:
        super().__init__(head)
        require_stock_parts(head)
        watch_loading(head)

    def candidates(self, outputs: tuple, frames: Frames, test_cfg: Mapping[str, Any]) -> Fields:
        return yolo_candidates(self.head, outputs[0], None, test_cfg)

    def loss(self, features: Sequence[Tensor], samples: SampleList) -> dict:
        objects, ignored, _ = unpack_gt_instances(samples)
        return yolo_losses(self.head, self.head(features)[0], None, objects, ignored)


@decodes(GaussianYOLOV3Head)
class GaussianYOLOV3Decoder(Decoder):
    fields = frozenset({"variances", "edge_stds"})

    def candidates(self, outputs: tuple, frames: Frames, test_cfg: Mapping[str, Any]) -> Fields:
        return yolo_candidates(self.head, outputs[0], outputs[1], test_cfg)
