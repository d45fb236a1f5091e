"""Open a trained detector, and store one."""

import copy
from collections.abc import Sequence
from pathlib import Path

import torch
from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.model import revert_sync_batchnorm
from mmengine.runner import load_checkpoint

from ...files import replacing, require_free, write_text
from ...models import WLUDetector
from .configs import config_text
from .training import quietly


def load_detector(cfg: Config, checkpoint: str | Path, device: str | None = None) -> WLUDetector:
    """Build the config's model as a ``WLUDetector``, ready to predict."""
    settings = copy.deepcopy(cfg.model)
    settings.type = "WLUDetector"
    with quietly():
        model = revert_sync_batchnorm(MODELS.build(settings))
        load_checkpoint(model, str(checkpoint), map_location="cpu")
    return model.to(device or get_device(), memory_format=torch.channels_last).eval()


def require_free_model(out: Path, overwrite: bool) -> None:
    require_free(out / "config.py", out / "model.pth", overwrite=overwrite)


def save_model(model: torch.nn.Module, cfg: Config, classes: Sequence[str], out: Path) -> None:
    """Write ``config.py``, and ``model.pth`` with the weights, the class names and the config."""
    text = config_text(cfg)
    state = {name: value.cpu().contiguous() for name, value in model.state_dict().items()}
    meta = dict(cfg=text, dataset_meta=dict(classes=tuple(classes)))
    with replacing(out / "model.pth") as scratch:
        torch.save(dict(state_dict=state, meta=meta), scratch)
        write_text(out / "config.py", text)
