"""YOLO-wLU for MMDetection. Importing the package registers its components."""

from .engine.install import require_mmcv

require_mmcv()  # before mmdet is imported, whose own errors give no remedy

from .apis.predictor import Predictor  # noqa: E402
from .core.calibration.stored import migrate  # noqa: E402
from .core.paths import config  # noqa: E402
from .datasets import batches  # noqa: E402, F401  (it registers its sampler and its collate function)
from .datasets.dataset import WLUDataset  # noqa: E402
from .engine import safe_loading as checkpoints  # noqa: E402
from .engine import unfolding  # noqa: E402, F401  (it registers its hook)
from .engine.metrics import (
    UncertaintyMetric,
    WLUCocoMetric,
)
from .engine.runner import WLURunner  # noqa: E402
from .models import GaussianYOLOV3Head, NLLTanhLoss, WLUDetector  # noqa: E402
from .postprocess import MNMS, UncertaintyScore  # noqa: E402
from .report.visualizer import WLUVisualizer  # noqa: E402

checkpoints.register_safe_loaders(migrate)

__all__ = [
    "MNMS",
    "GaussianYOLOV3Head",
    "NLLTanhLoss",
    "Predictor",
    "UncertaintyMetric",
    "UncertaintyScore",
    "WLUCocoMetric",
    "WLUDataset",
    "WLUDetector",
    "WLURunner",
    "WLUVisualizer",
    "config",
]
