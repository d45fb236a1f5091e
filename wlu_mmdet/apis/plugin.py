"""Register every component that a config can name."""

import functools
import importlib

from ..engine.install import require_mmdetection

_MODULES = (
    "datasets.batches",
    "datasets.dataset",
    "engine.metrics.coco",
    "report.metric",
    "engine.runner",
    "engine.unfolding",
    "models",
    "report.visualizer",
)


@functools.cache
def register() -> None:
    """Import MMDetection and the plugin's components, and make MMEngine load checkpoints safely.

    Raises:
        ImportError: If MMDetection is missing or broken. The message says how to mend that.
    """
    require_mmdetection()
    for name in _MODULES:
        importlib.import_module(f"..{name}", __package__)
    importlib.import_module("..engine.safe_loading", __package__).register_safe_loaders()
