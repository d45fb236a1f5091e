"""Measure detections against labels, in NumPy."""

from .coco import WLUCocoMetric
from .metric import UncertaintyMetric

__all__ = ["UncertaintyMetric", "WLUCocoMetric"]
