"""Read the config that a checkpoint carries, without running it.

It is Python text, and MMEngine imports and calls whatever a ``type`` names. So we parse it as
data, keep only what prediction needs, and accept only registered components.
"""

import ast
from collections.abc import Iterator
from typing import Any

from mmdet.models import BaseDetector
from mmdet.registry import MODELS, TASK_UTILS
from mmengine.config import Config

from ...data.pipelines import resizing_steps

_RESIZING = {"Resize", "FixScaleResize", "FixShapeResize", "Pad"}
_NOT_NEEDED = {"init_cfg", "pretrained", "batch_augments", "_scope_"}


def stored_config(checkpoint: dict) -> Config:
    """Return the model and its resizing. Raise ``ValueError`` if they take more than data."""
    try:
        values = {
            ast.unparse(line.targets[0]): line.value
            for line in ast.parse(checkpoint.get("meta", {}).get("cfg", "")).body
            if isinstance(line, ast.Assign)
        }
        if "model" not in values:
            raise ValueError("there is none")
        names = values.keys() & {"model", "test_dataloader", "val_dataloader"}
        cfg = Config({name: _data(values[name]) for name in names})
        steps, cfg.model.type = resizing_steps(cfg), "WLUDetector"
        unknown = {step.type for step in steps} - _RESIZING
        unknown |= {
            kind for part in cfg.model.values() for kind in _types(part) if not _known(kind)
        }
        if unknown:
            raise ValueError(f"it names {', '.join(sorted(map(repr, unknown)))}")
    except (SyntaxError, ValueError) as error:
        raise ValueError(
            f"The checkpoint's own config cannot be used ({error}). Give one with --config."
        ) from None
    return Config(dict(model=cfg.model, test_dataloader=dict(dataset=dict(pipeline=steps))))


def _data(node: ast.expr) -> Any:
    """Like ``ast.literal_eval``, but with the ``dict(...)`` and ``inf`` that MMEngine writes."""
    match node:
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords):
            return {k.arg: _data(k.value) for k in keywords if k.arg not in _NOT_NEEDED}
        case ast.Call(func=ast.Name(id="range")):
            return None  # only a dataset's `indices`
        case ast.List(elts=items):
            return [_data(item) for item in items]
        case ast.Tuple(elts=items):
            return tuple(_data(item) for item in items)
        case ast.Name(id="inf"):
            return float("inf")
    return ast.literal_eval(node)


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
