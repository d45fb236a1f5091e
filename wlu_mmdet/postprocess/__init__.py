"""What happens between a head's candidates and the final detections."""

from .pipeline import PostProcessor
from .rescore import UncertaintyScore
from .suppress import MNMS, NMS, SoftNMS

__all__ = ["MNMS", "NMS", "PostProcessor", "SoftNMS", "UncertaintyScore"]
