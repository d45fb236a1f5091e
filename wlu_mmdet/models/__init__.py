"""The detector, backbones, head and losses that configs can name."""

from .darknet.network import DarknetNetwork
from .detector import WLUDetector
from .losses import LikelihoodLoss, NLLTanhLoss
from .tiny import TinyPyramid
from .tta import WLUTTAModel
from .variance_branch import VarianceBranch
from .yolo.gaussian_head import GaussianYOLOV3Head

__all__ = [
    "DarknetNetwork",
    "GaussianYOLOV3Head",
    "LikelihoodLoss",
    "NLLTanhLoss",
    "TinyPyramid",
    "VarianceBranch",
    "WLUDetector",
    "WLUTTAModel",
]
