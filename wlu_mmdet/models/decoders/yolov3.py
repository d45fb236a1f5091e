"""Decoders for the stock and the Gaussian YOLOv3 head. Both use ``yolo_candidates``."""

from mmdet.models import YOLOV3Head

from ...postprocess import BoxTable, ImageSizes, PostProcessor
from ..yolo.decode import yolo_candidates
from ..yolo.gaussian_head import GaussianYOLOV3Head
from .base import Decoder, decodes


@decodes(YOLOV3Head)
class YOLOV3Decoder(Decoder):
    """Decoder for MMDetection's ``YOLOV3Head``."""

    def candidates(self, outputs: tuple, sizes: ImageSizes, test_cfg: PostProcessor) -> BoxTable:
        """Return the (anchor, class) pairs that pass ``conf_thr`` and ``score_thr``."""
        return yolo_candidates(self.head, outputs[0], None, test_cfg)


@decodes(GaussianYOLOV3Head)
class GaussianYOLOV3Decoder(Decoder):
    """Decoder for ``GaussianYOLOV3Head``. The candidates have ``variances`` and ``edge_stds``."""

    columns = frozenset({"variances", "edge_stds"})

    def candidates(self, outputs: tuple, sizes: ImageSizes, test_cfg: PostProcessor) -> BoxTable:
        """Return the (anchor, class) pairs that pass ``conf_thr`` and ``score_thr``."""
        return yolo_candidates(self.head, outputs[0], outputs[1], test_cfg)
