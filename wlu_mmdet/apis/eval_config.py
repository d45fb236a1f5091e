"""A config for a checkpoint and some labels, so that a user need not write one."""

from pathlib import Path
from typing import Any

from mmengine.config import Config

from ..datasets.discovery import find_splits
from ..datasets.pipelines import configured_classes, inference_loader, innermost, resizing_steps
from ..engine.configs.files import load_config
from ..engine.configs.stored import stored_config, stored_datasets
from ..engine.safe_loading import stored_classes
from .loading import read_checkpoint

_META = ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor", "border")


def config_for(
    checkpoint: str,
    labels: Path,
    images: Path | None = None,
    split: str | None = None,
    config: str | None = None,
) -> tuple[Config, list[str]]:
    """Return a config that validates and tests the checkpoint on the labels, and notes on those.

    Args:
        split: By default ``val``, or else ``test``, or else the only one.
        config: Needed only if the checkpoint does not carry a usable one.
    """
    stored = read_checkpoint(checkpoint)
    cfg = load_config(config) if config else stored_config(stored)
    if not config:
        trained_on = stored_datasets(stored, "train_dataloader", "trained_on")
        cfg.update(default_scope="mmdet", trained_on=trained_on)
    if not (classes := stored_classes(stored) or configured_classes(cfg)):
        raise ValueError(f"{checkpoint} names no classes. Give a --config with metainfo.classes.")
    splits, notes = find_splits(labels, images=images)
    name = split or next(name for name in ("val", "test", "train") if name in splits)
    if name not in splits:
        raise ValueError(f"{labels} has no `{name}` split, only {', '.join(splits)}.")
    if len(splits) > 1:
        notes.append(f"Took the `{name}` split of {', '.join(splits)}; --split takes another.")

    # What the model was told to ignore in training counts neither way here too.
    sources = [innermost(inference_loader(cfg)), *cfg.get("trained_on", [])]
    keys = ("ignore_classes", "omit_classes")
    settings: dict[str, Any] = {key: each[key] for each in sources for key in keys if key in each}
    settings |= splits[name].settings
    load = dict(innermost(inference_loader(cfg)).pipeline[0], type="LoadImageFromFile")
    pipeline = [load, *resizing_steps(cfg), dict(type="PackDetInputs", meta_keys=_META)]
    dataset = dict(settings, type="WLUDataset", test_mode=True, pipeline=pipeline)
    dataset["metainfo"] = dict(classes=tuple(classes))
    evaluator = dict(settings, type="WLUCocoMetric", img_dir=settings["data_prefix"]["img"])
    del evaluator["data_prefix"]
    for stage in ("val", "test"):
        sampler = dict(type="DefaultSampler", shuffle=False)
        cfg[f"{stage}_dataloader"] = dict(batch_size=1, sampler=sampler, dataset=dataset)
        cfg[f"{stage}_evaluator"], cfg[f"{stage}_cfg"] = evaluator, {}
    cfg.pop("calib_dataloader", None)
    return cfg, notes
