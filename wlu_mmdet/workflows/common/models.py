"""Open a trained detector, and store one."""

from collections.abc import Sequence
from pathlib import Path

import torch
from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import init_default_scope
from mmengine.runner import CheckpointLoader

from ...compat.checkpoints import stored_classes
from ...compat.devices import usable_device
from ...data.labels import require_same_order
from ...data.pipelines import configured_classes
from ...files import replacing, require_free, write_text
from ...models import WLUDetector
from .configs import config_text, copy_config
from .training import quietly


def plugin_config(cfg: Config) -> Config:
    """Copy a config, and make it use ``WLUDetector`` and ``WLURunner``."""
    cfg = copy_config(cfg)
    if "roi_head" in cfg.model or "bbox_head" not in cfg.model:
        raise ValueError("This model is not supported: it is not a one-stage detector.")
    cfg.model.type = "WLUDetector"
    cfg.setdefault("runner_type", "WLURunner")
    imports = cfg.get("custom_imports", {}).get("imports", [])
    imports = [imports] if isinstance(imports, str) else imports
    cfg.custom_imports = dict(imports=list(dict.fromkeys([*imports, "wlu_mmdet"])))
    return cfg


def load_detector(cfg: Config, checkpoint: str | Path, device: str | None = None) -> WLUDetector:
    """Build the config's model as a ``WLUDetector``, ready to predict."""
    stored = read_checkpoint(checkpoint)
    require_same_order(stored_classes(stored), configured_classes(cfg))
    return build_detector(cfg, stored, device)


def read_checkpoint(path: str | Path) -> dict:
    with quietly():
        return CheckpointLoader.load_checkpoint(str(path), map_location="cpu")


def build_detector(cfg: Config, checkpoint: dict, device: str | None) -> WLUDetector:
    """Raise ``ValueError`` if the checkpoint leaves any of the model's weights unfilled."""
    init_default_scope("mmdet")
    try:
        model = revert_sync_batchnorm(MODELS.build(plugin_config(cfg).model))
    except TypeError as error:  # an unsupported head, or an unknown key
        raise ValueError(str(error)) from error
    state = checkpoint.get("state_dict", checkpoint)
    state = {name.removeprefix("module."): value for name, value in state.items()}
    for name, value in model.state_dict().items():
        if value.is_floating_point() and getattr(state.get(name), "shape", None) != value.shape:
            has = f"has shape {list(state[name].shape)}" if name in state else "is missing"
            raise ValueError(
                f"The checkpoint does not fit the config: {name} {has}, and should be "
                f"{list(value.shape)}. Is it of another head, or another number of classes?"
            )
    model.load_state_dict(state, strict=False)
    model.cfg = cfg
    return model.to(usable_device(device), memory_format=torch.channels_last).eval()


def require_free_model(out: Path, overwrite: bool) -> None:
    require_free(out / "config.py", out / "model.pth", overwrite=overwrite)


def save_model(model: torch.nn.Module, cfg: Config, classes: Sequence[str], out: Path) -> None:
    """Write ``config.py``, and ``model.pth`` with the weights, the class names and the config."""
    text = config_text(cfg)
    state = {name: value.cpu().contiguous() for name, value in model.state_dict().items()}
    if certificate := getattr(model, "certificate", None):
        state |= certificate.to_state()
    meta = dict(cfg=text, dataset_meta=dict(classes=tuple(classes)))
    with replacing(out / "model.pth") as scratch:
        torch.save(dict(state_dict=state, meta=meta), scratch)
        write_text(out / "config.py", text)
