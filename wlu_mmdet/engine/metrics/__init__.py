"""Measure detections against labels, in NumPy."""

from .coco import WLUCocoMetric
from .uncertainty import UncertaintyMetric

__all__ = ["UncertaintyMetric", "WLUCocoMetric"]
