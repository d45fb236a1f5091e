"""Open a trained detector, and store one."""

import contextlib
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import init_default_scope
from mmengine.runner import CheckpointLoader

from ..core.files import replacing, require_free, write_text
from ..datasets.labels import require_same_order
from ..datasets.pipelines import configured_classes
from ..engine.configs.files import copy_config
from ..engine.configs.text import config_text
from ..engine.devices import usable_device
from ..engine.install import ops_device, to_channels_last
from ..engine.logs import quietly
from ..engine.safe_loading import stored_classes
from ..models.detector import WLUDetector, detector_class
from ..models.ssd import mend_heads
from ..postprocess.keys import OURS, names_fusion
from ..postprocess.pipeline import fusing, with_keys
from .pretrained import DETR, detr_checkpoint


def plugin_config(cfg: Config) -> Config:
    """Copy a config, and make it use ``WLURunner``, and ``WLUDetector`` on top of its own class."""
    cfg = copy_config(cfg)
    if str(cfg.model.type).rpartition(".")[2] != "WLUDetector":
        cfg.model.type, cfg.model.base = "WLUDetector", cfg.model.type
    cfg.model.test_cfg = with_keys(cfg.model.get("test_cfg") or {})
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
    if path == DETR and not Path(path).is_file():
        return detr_checkpoint()
    if Path(path).suffix.lower() == ".onnx":
        raise ValueError(
            f"{path} is an ONNX graph, which runs in ONNX Runtime. Give the model.pth that it was "
            "exported from."
        )
    with quietly():
        return CheckpointLoader.load_checkpoint(str(path), map_location="cpu")


def build_detector(cfg: Config, checkpoint: dict, device: str | None) -> WLUDetector:
    """Raise ``RuntimeError`` if the checkpoint leaves any of the model's weights unfilled."""
    init_default_scope("mmdet")
    try:
        model = revert_sync_batchnorm(MODELS.build(plugin_config(cfg).model))
    except (KeyError, TypeError) as error:  # an unknown component or key
        raise ValueError(str(error)) from error
    state = _unwrapped(checkpoint.get("state_dict", checkpoint))
    with contextlib.suppress(RuntimeError):  # for a shape, which `require_filled` explains
        model.load_state_dict(state, strict=False)
    model.load_check.require_filled()
    model.cfg = cfg
    return _placed(model, usable_device(device), decoded=bool(model.head_decoder))


def _placed(model: Any, device: torch.device, decoded: bool) -> Any:
    """A distilled detector's ``to`` takes a device alone, and its ``eval`` returns nothing."""
    if decoded:  # other heads may view their maps in ways that need the usual layout
        to_channels_last(model)
    model.to(device if decoded else ops_device(device))  # stock code needs mmcv's ops
    model.eval()
    return model


def _unwrapped(state: dict) -> dict:
    """Drop the prefix of a distributed wrapper, and keep the versions that some layers read."""
    weights: Any = OrderedDict((key.removeprefix("module."), v) for key, v in state.items())
    weights._metadata = getattr(state, "_metadata", None)
    return weights


def stock_detector(
    cfg: Config, checkpoint: str | Path, device: torch.device, test_cfg: dict | None = None
) -> Any:
    """Build the same network as MMDetection would have it, with none of our parts, to time it."""
    cfg = plugin_config(cfg)
    model = cfg.model
    model.test_cfg = model.test_cfg if test_cfg is None else test_cfg
    model.type = detector_class(model.pop("base", None), model)
    model.pop("variance_branch", None)
    if names_fusion(model.test_cfg):
        model.test_cfg = with_keys(model.test_cfg, nms=fusing(model.test_cfg, "nms"))
    if model.test_cfg.keys() <= set(OURS):
        del model["test_cfg"]
    if (model.get("bbox_head") or {}).get("type") == "GaussianYOLOV3Head":
        ours = ("loss_xy", "loss_wh", "weigh_by_size", "scale_gradient", "predicts_stds")
        model.bbox_head = {k: v for k, v in model.bbox_head.items() if k not in ours}
        model.bbox_head.type = "YOLOV3Head"
    stock = revert_sync_batchnorm(MODELS.build(model))
    mend_heads(stock)
    stored = read_checkpoint(checkpoint)
    stock.load_state_dict(_unwrapped(stored.get("state_dict", stored)), strict=False)
    stock.cfg = cfg
    return _placed(stock, device, decoded=False)


def require_free_model(out: Path, overwrite: bool) -> None:
    require_free(out / "config.py", out / "model.pth", overwrite=overwrite)


def save_model(model: torch.nn.Module, cfg: Config, classes: Sequence[str], out: Path) -> None:
    """Write ``config.py``, and ``model.pth`` with the weights, the class names and the config."""
    text = config_text(cfg)
    state = model.state_dict()
    state.update({name: value.cpu().contiguous() for name, value in state.items()})
    if stored := getattr(model, "stored_calibration", None):
        state.update(stored.to_state())
    meta = dict(cfg=text, dataset_meta=dict(classes=tuple(classes)))
    with replacing(out / "model.pth") as scratch:
        torch.save(dict(state_dict=state, meta=meta), scratch)
        write_text(out / "config.py", text)
