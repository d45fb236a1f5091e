"""Read the config stored in a checkpoint, without running it.

The config is Python source, and MMEngine imports and calls whatever a ``type`` names. So we parse
it as data, keep only what prediction needs, and accept only registered components.
"""

import re
from collections.abc import Iterator
from typing import Any

from mmdet.registry import MODELS, TASK_UTILS
from mmengine.config import Config

from ...datasets.pipelines import LOADERS, image_steps, leaves, stretches_deep_images
from .files import require_mmdet_3
from .text import parse_config

_STEPS = {"Resize", "FixScaleResize", "FixShapeResize", "Pad", "RandomCenterCropPad", "Normalize"}
_STEPS |= {*LOADERS}
_TYPE_KEYS = ("type", "base", "_scope_")
_DATASETS = ("WLUDataset", "CocoDataset", "VOCDataset")
_DATASET_KEYS = {"type", "ann_file", "data_root", "data_prefix", "metainfo", "indices", "split"}
_DATASET_KEYS |= {"part", "scenes"}
_DATASET_KEYS |= {"voc_origin", "ignore_classes", "omit_classes", "rename_classes"}
_OPS = {"nms", "soft_nms", "RoIAlign", "RoIPool", "SimpleRoIAlign", "DeformRoIPoolPack"}
_NOT_NEEDED = {"init_cfg", "pretrained", "teacher_ckpt", "batch_augments", "_scope_"}
_NOT_NEEDED |= {"backend_args", "file_client_args"}  # these may name a server, or a class to import


def stored_config(checkpoint: dict) -> Config:
    """Return a config with the checkpoint's model and the image steps of its test pipeline.

    Raises:
        ValueError: If the config is missing, is not plain data, or names an unknown component.
    """
    try:
        names = ("model", "test_dataloader", "val_dataloader")
        values = parse_config(checkpoint.get("meta", {}).get("cfg", ""), names)
        if "model" not in values:
            raise ValueError("there is none")
        cfg = Config(_pruned(values))
        require_mmdet_3(cfg)
        steps = image_steps(cfg)
        unknown = {step.type for step in steps if _unscoped(step.type) not in _STEPS}
        unknown |= {kind for kind in _types(cfg.model) if not _is_known(kind)}
        if unknown:
            raise ValueError(f"it names {', '.join(sorted(map(repr, unknown)))}")
    except ValueError as error:
        raise ValueError(
            f"The checkpoint's own config cannot be used ({error}). Give one with --config."
        ) from None
    dataset = dict(type="WLUDataset", stretch_deep_images=stretches_deep_images(cfg))
    dataset["pipeline"] = steps
    return Config(dict(model=cfg.model, test_dataloader=dict(dataset=dataset)))


def stored_datasets(meta: dict, *keys: str) -> list[dict]:
    """Return the settings of datasets in a checkpoint's config.

    Args:
        meta: The checkpoint's ``meta``.
        keys: Config keys of dataloaders or of lists of datasets. The first non-empty one is used.

    Returns:
        Only local datasets of a known type, and only the settings that select their data.
    """
    try:
        values = Config(parse_config(meta["cfg"], keys))
    except (KeyError, ValueError):
        return []
    found: Any = next(filter(None, map(values.get, keys)), [])
    datasets = [item.to_dict() for item in (found if isinstance(found, list) else leaves(found))]
    kept = [{k: v for k, v in item.items() if k in _DATASET_KEYS} for item in datasets]
    local = [item for item in kept if "://" not in str(item)]
    return [item for item in local if _unscoped(item.get("type", "WLUDataset")) in _DATASETS]


def _pruned(value: Any) -> Any:
    """Return nested config data without the keys in ``_NOT_NEEDED``."""
    if isinstance(value, dict):
        return {key: _pruned(item) for key, item in value.items() if key not in _NOT_NEEDED}
    return type(value)(map(_pruned, value)) if isinstance(value, list | tuple) else value


def _types(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        yield from (value[key] for key in _TYPE_KEYS if key in value)
        yield from {"teacher_config"} & value.keys()  # names a file to run, so always refused
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _types(item)


def _unscoped(kind: Any) -> str:
    return re.sub(r"^(mmdet|mmcv\.transforms\.(processing|loading))\.", "", str(kind))


def _is_known(kind: Any) -> bool:
    registered = (MODELS.parent, MODELS, TASK_UTILS)
    name = _unscoped(kind)
    return name in _OPS or any(name in registry.module_dict for registry in registered)
