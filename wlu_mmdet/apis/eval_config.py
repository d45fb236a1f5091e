"""Open a checkpoint with a config that tests it on the labels that a user names."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ..datasets.discovery import find_splits
from ..datasets.pipelines import (
    inference_loader,
    inference_pipeline,
    innermost,
    resizing_steps,
)
from ..engine.configs.stored import stored_datasets
from .inputs import Inputs
from .loading import load

_META = ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor", "border")


def load_with_data(inputs: Inputs) -> tuple[Any, list[str]]:
    """Return the detector, whose ``cfg`` names the images to use, and notes on the labels."""
    model = load(inputs.model, inputs.config, inputs.device, inputs.cfg_options)
    if not inputs.labels:
        return model, []
    if not model.classes:
        raise ValueError(f"{inputs.model} names no classes. Give a --config with metainfo.classes.")
    if inputs.config is None:
        trained_on = stored_datasets(model.meta, "train_dataloader", "trained_on")
        model.cfg.update(default_scope="mmdet", trained_on=trained_on)
    images = Path(inputs.images) if inputs.images else None
    notes = _use_labels(model.cfg, model.classes, Path(inputs.labels), images, inputs.split)
    options = (inputs.cfg_options or {}).items()
    model.cfg.merge_from_dict({k: v for k, v in options if not k.startswith("model")})
    return model, notes


def _use_labels(
    cfg: Config, classes: Sequence[str], labels: Path, images: Path | None, split: str | None
) -> list[str]:
    """Make the config validate and test on ``split``: by default ``val``, ``test`` or ``train``."""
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
    first = dict(inference_pipeline(cfg)[0], type="LoadImageFromFile")
    pipeline = [first, *resizing_steps(cfg), dict(type="PackDetInputs", meta_keys=_META)]
    dataset = dict(settings, type="WLUDataset", test_mode=True, pipeline=pipeline)
    dataset["metainfo"] = dict(classes=tuple(classes))
    evaluator = dict(settings, type="WLUCocoMetric", img_dir=settings["data_prefix"]["img"])
    del evaluator["data_prefix"]
    for stage in ("val", "test"):
        sampler = dict(type="DefaultSampler", shuffle=False)
        cfg[f"{stage}_dataloader"] = dict(batch_size=1, sampler=sampler, dataset=dataset)
        cfg[f"{stage}_evaluator"], cfg[f"{stage}_cfg"] = evaluator, {}
    cfg.pop("calib_dataloader", None)
    return notes
