"""What happens between a head's candidates and the final detections."""

from ..core.table import BoxTable, ImageSizes
from .pipeline import PostProcessor

__all__ = ["BoxTable", "ImageSizes", "PostProcessor"]  # what a user's own decoder needs
