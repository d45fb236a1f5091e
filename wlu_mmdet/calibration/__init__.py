"""Intervals with a stated coverage: the model, fitting it, what it is valid for, and its format."""

from .linear import Calibration
from .stored import StoredCalibration

__all__ = ["Calibration", "StoredCalibration"]
