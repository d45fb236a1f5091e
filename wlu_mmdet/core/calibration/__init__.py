"""Scores, probabilities and intervals: the model, fitting it, its validity and its format."""

from .learnt import LearntCalibration
from .stored import Calibration, StoredCalibration

__all__ = ["Calibration", "LearntCalibration", "StoredCalibration"]
