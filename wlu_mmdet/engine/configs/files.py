"""Read, copy and write configs."""

import contextlib
from collections.abc import Mapping
from inspect import ismodule
from pathlib import Path
from typing import Any

import mmdet.registry
from mmengine.config import Config
from mmengine.hub import get_config
from mmengine.registry import Registry, init_default_scope

from ...core.paths import config


def load_config(path: str | Path, options: Mapping[str, Any] | None = None) -> Config:
    """Return the config at ``path``, with the ``--cfg-options`` in ``options`` applied.

    ``path`` may also be ``mmdet::...`` or, as in mim, the name of a shipped config.
    """
    if not Path(path).exists() and Path(path).parent.parts[:1] in ((), ("configs",)):
        with contextlib.suppress(FileNotFoundError):
            path = config(Path(path).name)
    try:
        cfg = get_config(str(path)) if str(path).startswith("mmdet::") else Config.fromfile(path)
    except (SyntaxError, NameError, TypeError) as error:
        raise ValueError(f"{path} is not a valid config: {error}") from error
    if cfg.get("model") and not isinstance(cfg.model.get("type", ""), str):
        cfg = Config(
            {**_with_names(cfg._cfg_dict), "default_scope": "mmdet"}, filename=cfg.filename
        )
    cfg.merge_from_dict(dict(options or {}))
    init_default_scope(cfg.get("default_scope") or "mmdet")
    return cfg


def require_mmdet_3(cfg: Config) -> None:
    """Raise ``ValueError`` for a detector's config of MMYOLO or of MMDetection 2."""
    model = cfg.get("model") or {}
    if cfg.get("default_scope") == "mmyolo" or str(model.get("type")).endswith("YOLODetector"):
        raise ValueError(
            "This is a config of MMYOLO, whose models do not run here. Write a COCO results file "
            "with MMYOLO's own tools/test.py, and give that in the place of the model."
        )
    if "backbone" in model and "data_preprocessor" not in model:
        raise ValueError(
            "The model has no data_preprocessor, as in MMDetection 2. Give the same model's config "
            "for MMDetection 3, under which its weights usually load."
        )


def _with_names(value: Any) -> Any:
    """Replace the classes that a new-style config imports with their names, to get plain data."""
    if isinstance(value, dict):
        return {key: _with_names(item) for key, item in value.items() if not ismodule(item)}
    if isinstance(value, list | tuple):
        return type(value)(map(_with_names, value))
    if not callable(value):
        return value
    if value.__module__.startswith("mmcv.ops"):  # MMDetection finds these by their bare name
        return value.__name__
    for registry in (getattr(mmdet.registry, name) for name in dir(mmdet.registry)):
        if isinstance(registry, Registry) and registry.parent:
            names = {**registry.parent.module_dict, **registry.module_dict}
            if name := next((name for name in names if names[name] is value), None):
                return name
    return f"{value.__module__}.{value.__qualname__}"


def copy_config(cfg: Config) -> Config:
    """Return a deep copy that skips MMEngine's slow code formatting when it is logged."""
    return Config(cfg.to_dict(), format_python_code=False)
