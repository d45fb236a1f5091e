"""The losses, the head and the detector that configs name."""

from .detector import WLUDetector
from .losses import LikelihoodLoss, NLLTanhLoss
from .tiny import TinyPyramid
from .yolo.gaussian_head import GaussianYOLOV3Head

__all__ = ["GaussianYOLOV3Head", "LikelihoodLoss", "NLLTanhLoss", "TinyPyramid", "WLUDetector"]
