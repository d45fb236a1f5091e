"""Read the config that a checkpoint carries, without running it.

It is Python text, and MMEngine imports and calls whatever a ``type`` names. So we parse it as
data, keep only what prediction needs, and accept only registered components.
"""

from collections.abc import Iterator
from typing import Any

from mmdet.models import BaseDetector
from mmdet.registry import MODELS, TASK_UTILS
from mmengine.config import Config

from ...compat.config_text import parse_config
from ...data.pipelines import loading_options, resizing_steps

_RESIZING = {"Resize", "FixScaleResize", "FixShapeResize", "Pad"}
_NOT_NEEDED = {"init_cfg", "pretrained", "batch_augments", "_scope_"}


def stored_config(checkpoint: dict) -> Config:
    """Return the model and its resizing. Raise ``ValueError`` if they take more than data."""
    try:
        names = ("model", "test_dataloader", "val_dataloader")
        values = parse_config(checkpoint.get("meta", {}).get("cfg", ""), names)
        if "model" not in values:
            raise ValueError("there is none")
        cfg = Config(_needed(values))
        steps, cfg.model.type = resizing_steps(cfg), "WLUDetector"
        unknown = {step.type for step in steps} - _RESIZING
        unknown |= {
            kind for part in cfg.model.values() for kind in _types(part) if not _known(kind)
        }
        if unknown:
            raise ValueError(f"it names {', '.join(sorted(map(repr, unknown)))}")
    except ValueError as error:
        raise ValueError(
            f"The checkpoint's own config cannot be used ({error}). Give one with --config."
        ) from None
    steps.insert(0, dict(loading_options(cfg), type="LoadImageFromFile"))
    return Config(dict(model=cfg.model, test_dataloader=dict(dataset=dict(pipeline=steps))))


def _needed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _needed(item) for key, item in value.items() if key not in _NOT_NEEDED}
    return type(value)(map(_needed, value)) if isinstance(value, list | tuple) else value


def _types(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        yield from (value[key] for key in ("type", "_scope_") if key in value)
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _types(item)


def _known(kind: Any) -> bool:
    name = str(kind).removeprefix("mmdet.")
    found = {**MODELS.parent.module_dict, **MODELS.module_dict, **TASK_UTILS.module_dict}.get(name)
    if isinstance(found, type) and issubclass(found, BaseDetector):
        return False  # some run another config file
    return found is not None or name in ("nms", "soft_nms")
