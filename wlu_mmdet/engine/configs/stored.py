"""Read the config that a checkpoint carries, without running it.

It is Python text, and MMEngine imports and calls whatever a ``type`` names. So we parse it as
data, keep only what prediction needs, and accept only registered components.
"""

import re
from collections.abc import Iterator
from typing import Any

from mmdet.registry import MODELS, TASK_UTILS
from mmengine.config import Config

from ...datasets.pipelines import (
    inference_pipeline,
    leaves,
    loading_options,
    resizing_steps,
)
from .text import parse_config

_RESIZING = {"Resize", "FixScaleResize", "FixShapeResize", "Pad", "RandomCenterCropPad"}
_NAMING = ("type", "base", "_scope_")
_DATASETS = ("WLUDataset", "CocoDataset", "VOCDataset")
_DATASET_KEYS = {"type", "ann_file", "data_root", "data_prefix", "metainfo", "indices", "split"}
_DATASET_KEYS |= {"part", "voc_origin", "ignore_classes", "omit_classes"}
_OPS = {"nms", "soft_nms", "RoIAlign", "RoIPool", "SimpleRoIAlign", "DeformRoIPoolPack"}
_NOT_NEEDED = {"init_cfg", "pretrained", "teacher_ckpt", "batch_augments", "_scope_"}


def stored_config(checkpoint: dict) -> Config:
    """Return the model and its resizing. Raise ``ValueError`` if they take more than data."""
    try:
        names = ("model", "test_dataloader", "val_dataloader")
        values = parse_config(checkpoint.get("meta", {}).get("cfg", ""), names)
        if "model" not in values:
            raise ValueError("there is none")
        cfg = Config(_needed(values))
        steps = resizing_steps(cfg)
        unknown = {step.type for step in steps if _short(step.type) not in _RESIZING}
        unknown |= {kind for kind in _types(cfg.model) if not _known(kind)}
        if unknown:
            raise ValueError(f"it names {', '.join(sorted(map(repr, unknown)))}")
    except ValueError as error:
        raise ValueError(
            f"The checkpoint's own config cannot be used ({error}). Give one with --config."
        ) from None
    to_float32 = any(step.get("to_float32") for step in inference_pipeline(cfg))
    steps.insert(0, dict(loading_options(cfg), type="LoadImageFromFile", to_float32=to_float32))
    return Config(dict(model=cfg.model, test_dataloader=dict(dataset=dict(pipeline=steps))))


def stored_datasets(meta: dict, *keys: str) -> list[dict]:
    """Return the local, plain datasets under the first of ``keys`` in a checkpoint's config.

    Args:
        meta: The checkpoint's ``meta``.
        keys: Each names a dataloader, or a list of datasets.
    """
    try:
        values = Config(parse_config(meta["cfg"], keys))
    except (KeyError, ValueError):
        return []
    found: Any = next(filter(None, map(values.get, keys)), [])
    datasets = [each.to_dict() for each in (found if isinstance(found, list) else leaves(found))]
    kept = [{k: v for k, v in each.items() if k in _DATASET_KEYS} for each in datasets]
    local = [each for each in kept if "://" not in str(each)]
    return [each for each in local if _short(each.get("type", "WLUDataset")) in _DATASETS]


def _needed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _needed(item) for key, item in value.items() if key not in _NOT_NEEDED}
    return type(value)(map(_needed, value)) if isinstance(value, list | tuple) else value


def _types(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        yield from (value[key] for key in _NAMING if key in value)
        yield from {"teacher_config"} & value.keys()  # a file to run, and so never a known name
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _types(item)


def _short(kind: Any) -> str:
    return re.sub(r"^(mmdet|mmcv\.transforms\.processing)\.", "", str(kind))


def _known(kind: Any) -> bool:
    registered = (MODELS.parent, MODELS, TASK_UTILS)
    return _short(kind) in _OPS or any(_short(kind) in each.module_dict for each in registered)
