"""YOLOv3's heads. The stock one gets our decoding, without its faults."""

from mmdet.models import YOLOV3Head

from ...postprocess import BoxTable, ImageSizes, PostProcessor
from ..yolo.decode import yolo_candidates
from ..yolo.gaussian_head import GaussianYOLOV3Head
from .base import Decoder, decodes


@decodes(YOLOV3Head)
class YOLOV3Decoder(Decoder):
    def candidates(self, outputs: tuple, sizes: ImageSizes, test_cfg: PostProcessor) -> BoxTable:
        return yolo_candidates(self.head, outputs[0], None, test_cfg)


@decodes(GaussianYOLOV3Head)
class GaussianYOLOV3Decoder(Decoder):
    columns = frozenset({"variances", "edge_stds"})

    def candidates(self, outputs: tuple, sizes: ImageSizes, test_cfg: PostProcessor) -> BoxTable:
        return yolo_candidates(self.head, outputs[0], outputs[1], test_cfg)
