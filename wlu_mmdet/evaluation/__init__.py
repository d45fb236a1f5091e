"""Measure detections against labels, in NumPy."""

from .metric import UncertaintyMetric

__all__ = ["UncertaintyMetric"]
