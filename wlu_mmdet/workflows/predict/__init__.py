"""From images to detections: ``Predictor`` in Python, and ``wlu predict`` on files."""

from .command import predict
from .predictor import Predictor

__all__ = ["Predictor", "predict"]
