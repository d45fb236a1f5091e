"""What happens between a head's candidates and the final detections."""

from .fields import Fields, Frames, by_image
from .pipeline import PostProcessor
from .rescore import UncertaintyScore
from .suppress import MNMS, NMS, SoftNMS

__all__ = [
    "MNMS",
    "NMS",
    "Fields",
    "Frames",
    "PostProcessor",
    "SoftNMS",
    "UncertaintyScore",
    "by_image",
]
