"""The one way to open a trained detector, and to store one."""

import contextlib
from collections import OrderedDict
from collections.abc import Mapping, Sequence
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
from ..engine.configs.files import copy_config, load_config, require_mmdet_3
from ..engine.configs.stored import stored_config
from ..engine.configs.text import config_text
from ..engine.devices import usable_device
from ..engine.layout import to_channels_last
from ..engine.logs import quietly
from ..engine.safe_loading import stored_classes
from ..models.detector import as_wlu_detector
from ..models.loading import class_counts
from ..postprocess.keys import with_keys
from ..postprocess.nms import ops_device
from .pretrained import DETR, detr_checkpoint

_NOT_CHECKPOINTS = {
    ".onnx": "an ONNX graph, which runs in ONNX Runtime. Give the model.pth that it came from",
    ".json": "a JSON file. A COCO results file serves `wlu upgrade`, `calibrate`, `evaluate` and "
    "`predict`, as their first argument",
    ".pkl": "a pickle, such as `tools/test.py --out` writes. For a results file that `wlu` reads, "
    "add --cfg-options test_evaluator.outfile_prefix=results to that command",
}


def load(
    checkpoint: str | Path,
    config: str | Path | Config | None = None,
    device: str | None = None,
    cfg_options: Mapping[str, Any] | None = None,
) -> Any:
    """Open a trained detector. No code in the checkpoint is run.

    Args:
        checkpoint: A file or URL, or ``detr-resnet-50``.
        config: By default, the one that the checkpoint carries.
        device: By default, a GPU if there is one.
        cfg_options: Changes to the config, by dotted keys.

    Returns:
        A ``WLUDetector`` in evaluation mode. It has ``cfg``, the checkpoint's ``meta``, and
        ``classes``, which is None if neither the checkpoint nor the config names them.

    Raises:
        RuntimeError: If the checkpoint leaves any of the model's weights unfilled.
    """
    stored = _read_checkpoint(checkpoint)
    if config is None:
        cfg = stored_config(stored)
    else:
        cfg = copy_config(config if isinstance(config, Config) else load_config(config))
    cfg.merge_from_dict(dict(cfg_options or {}))
    require_mmdet_3(cfg)
    cfg = plugin_config(cfg)
    require_same_order(stored_classes(stored), configured_classes(cfg))

    init_default_scope("mmdet")
    try:
        model = revert_sync_batchnorm(MODELS.build(cfg.model))
    except (KeyError, TypeError) as error:  # an unknown component or key
        raise ValueError(str(error)) from error
    with contextlib.suppress(RuntimeError):  # for a shape, which `require_filled` explains
        model.load_state_dict(_unwrapped(stored.get("state_dict", stored)), strict=False)
    model.load_check.require_filled()
    counts = {count for _, count in class_counts(model)}
    named = (stored_classes(stored), configured_classes(cfg))
    model.classes = next((tuple(n) for n in named if n and counts <= {len(n)}), None)
    model.cfg, model.meta = cfg, stored.get("meta", {})

    if model.head_decoder:  # other heads may view their maps in ways that need the usual layout
        to_channels_last(model)
    where = usable_device(device)
    # A distilled detector's `to` takes a device alone, and its `eval` returns nothing.
    model.to(where if model.head_decoder else ops_device(where))  # stock code needs mmcv's ops
    model.eval()
    return model


def plugin_config(cfg: Config) -> Config:
    """Return a copy of a config that uses ``WLURunner``, and ``WLUDetector`` over its class."""
    cfg = copy_config(cfg)
    cfg.model = as_wlu_detector(cfg.model)
    cfg.model.test_cfg = with_keys(cfg.model.get("test_cfg") or {})
    cfg.setdefault("runner_type", "WLURunner")
    visualizer = dict(type="WLUVisualizer", vis_backends=[dict(type="LocalVisBackend")])
    cfg.visualizer = cfg.get("visualizer") or visualizer  # which `DetInferencer` needs
    imports = cfg.get("custom_imports", {}).get("imports", [])
    imports = [imports] if isinstance(imports, str) else imports
    cfg.custom_imports = dict(imports=list(dict.fromkeys([*imports, "wlu_mmdet"])))
    return cfg


def _read_checkpoint(path: str | Path) -> dict:
    if path == DETR and not Path(path).is_file():
        return detr_checkpoint()
    if kind := _NOT_CHECKPOINTS.get(Path(path).suffix.lower()):
        raise ValueError(f"{path} is not a checkpoint but {kind}.")
    with quietly():
        return CheckpointLoader.load_checkpoint(str(path), map_location="cpu")


def _unwrapped(state: dict) -> dict:
    """Drop the prefix of a distributed wrapper, and keep the versions that some layers read."""
    weights: Any = OrderedDict((key.removeprefix("module."), v) for key, v in state.items())
    weights._metadata = getattr(state, "_metadata", None)
    return weights


def require_free_model(out: Path, overwrite: bool) -> None:
    """Raise ``FileExistsError`` if ``save_model`` would replace files unasked."""
    require_free(out / "config.py", out / "model.pth", overwrite=overwrite)


def save_model(
    state: dict, cfg: Config, classes: Sequence[str], out: Path, comment: str = ""
) -> None:
    """Write ``config.py``, and ``model.pth`` with a state dict, the class names and the config."""
    text = comment + config_text(cfg)
    state.update({name: value.cpu().contiguous() for name, value in state.items()})
    meta = dict(cfg=text, dataset_meta=dict(classes=tuple(classes)))
    with replacing(out / "model.pth") as scratch:
        torch.save(dict(state_dict=state, meta=meta), scratch)
        write_text(out / "config.py", text)
