"""YOLO-wLU, tighter boxes and calibrated error bars, for MMDetection and for any other detector.

Importing the package registers its components with MMDetection, if that is installed.
``Calibrator``, and the functions that are given a results file, work without it.
"""

import importlib
import sys
from pathlib import Path
from typing import Any

from .apis.plugin import register
from .engine.install import require_mmdetection

# Each public name is imported when it is first used, from this module.
_STANDALONE = dict(
    Calibrator="core.calibration.calibrator",
    calibrate="apis.fitting",
    config="core.paths",
    evaluate="apis.evaluate",
    upgrade="apis.fitting",
)
_NEED_MMDETECTION = dict(
    GaussianYOLOV3Head="models",
    MNMS="postprocess.suppress",
    NLLTanhLoss="models",
    Predictor="apis.predictor",
    UncertaintyMetric="report.metric",
    UncertaintyScore="postprocess.rescore",
    WLUCocoMetric="engine.metrics.coco",
    WLUDataset="datasets.dataset",
    WLUDetector="models",
    WLURunner="engine.runner",
    WLUVisualizer="report.visualizer",
    export="apis.export",
)
__all__ = [*_STANDALONE, *_NEED_MMDETECTION]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name in _NEED_MMDETECTION:
        register()
    module = (_STANDALONE | _NEED_MMDETECTION)[name]
    return getattr(importlib.import_module(f".{module}", __name__), name)


# Registering takes seconds, which `wlu --help` and the jobs on results files should not wait for.
# The `wlu` command registers when it loads a model.
if Path(sys.argv[0]).stem != "wlu":
    try:
        require_mmdetection()
    except ImportError:
        pass  # it is raised again where MMDetection is needed
    else:
        register()
