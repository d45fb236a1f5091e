"""YOLO-wLU for MMDetection. Importing the package registers its components."""

from .compat.mmcv_ops import require_mmcv

require_mmcv()  # before mmdet is imported, whose own errors give no remedy

from .calibration.stored import migrate  # noqa: E402
from .compat import checkpoints  # noqa: E402
from .data import batches  # noqa: E402, F401  (it registers its sampler and its collate function)
from .data.dataset import WLUDataset  # noqa: E402
from .evaluation import UncertaintyMetric, WLUCocoMetric  # noqa: E402
from .models import GaussianYOLOV3Head, NLLTanhLoss, WLUDetector  # noqa: E402
from .paths import config  # noqa: E402
from .postprocess import MNMS, UncertaintyScore  # noqa: E402
from .predictor import Predictor  # noqa: E402
from .report.visualizer import WLUVisualizer  # noqa: E402
from .training import unfolding  # noqa: E402, F401  (it registers its hook)
from .training.runner import WLURunner  # noqa: E402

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
