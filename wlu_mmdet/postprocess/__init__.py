"""What happens between a head's candidates and the final detections."""

from ..core.table import BoxTable, ImageSizes
from .pipeline import PostProcessor
from .rescore import UncertaintyScore
from .suppress import MNMS, NMS, SoftNMS

__all__ = ["MNMS", "NMS", "BoxTable", "ImageSizes", "PostProcessor", "SoftNMS", "UncertaintyScore"]
