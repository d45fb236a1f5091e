"""What happens between a head's candidates and the final detections."""

from .pipeline import PostProcessor
from .rescore import UncertaintyScore
from .suppress import MNMS, NMS, SoftNMS
from .table import BoxTable, ImageSizes

__all__ = ["MNMS", "NMS", "BoxTable", "ImageSizes", "PostProcessor", "SoftNMS", "UncertaintyScore"]
