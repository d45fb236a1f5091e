"""Open a checkpoint with a config that tests it on the labels that a user names."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ..datasets.discovery import find_splits
from ..datasets.labels import Labels, name_key
from ..datasets.pipelines import image_steps, inference_loader, innermost, stretches_deep_images
from ..engine.class_order import set_classes, trained_order
from ..engine.configs.stored import stored_datasets
from .inputs import Inputs
from .loading import load

_META = ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor", "border")


def load_with_data(inputs: Inputs) -> tuple[Any, list[str]]:
    """Return the detector, whose ``cfg`` names the images to use, and notes on the labels."""
    model = load(inputs.model, inputs.config, inputs.device, inputs.cfg_options)
    notes = []
    if model.classes and (learnt := trained_order(model.meta, model.classes)) != model.classes:
        notes.append(
            f"CocoDataset trained the classes in the order of its label file, {learnt}, and not "
            "in that of metainfo.classes. The checkpoint has their names swapped; this run has not."
        )
        set_classes(model.cfg, learnt)
        model.classes = learnt
    if not inputs.labels:
        return model, notes
    if not model.classes:
        raise ValueError(f"{inputs.model} names no classes. Give a --config with metainfo.classes.")
    if inputs.config is None:
        trained_on = stored_datasets(model.meta, "train_dataloader", "trained_on")
        model.cfg.update(default_scope="mmdet", trained_on=trained_on)
    notes += _use_labels(model.cfg, model.classes, Path(inputs.labels), inputs)
    options = (inputs.cfg_options or {}).items()
    model.cfg.merge_from_dict({k: v for k, v in options if not k.startswith("model")})
    return model, notes


def _use_labels(cfg: Config, classes: Sequence[str], labels: Path, inputs: Inputs) -> list[str]:
    """Make the config validate and test on one split: by default ``val``, ``test`` or ``train``."""
    splits, notes = find_splits(labels, images=Path(inputs.images) if inputs.images else None)
    name = inputs.split or next(name for name in ("val", "test", "train") if name in splits)
    if name not in splits:
        raise ValueError(f"{labels} has no `{name}` split, only {', '.join(splits)}.")
    if len(splits) > 1:
        notes.append(f"Took the `{name}` split of {', '.join(splits)}; --split takes another.")

    # What the model was told to ignore in training counts neither way here too.
    sources = [innermost(inference_loader(cfg)), *cfg.get("trained_on", [])]
    keys = ("ignore_classes", "omit_classes")
    settings: dict[str, Any] = {key: each[key] for each in sources for key in keys if key in each}
    settings |= splits[name].settings
    rename = {k: v for each in sources for k, v in (each.get("rename_classes") or {}).items()}
    _check_map(inputs.rename or {}, splits[name].labels, classes)
    if rename := {**rename, **(inputs.rename or {})}:
        settings["rename_classes"] = rename
    known = [*classes, *rename, *(each for key in keys for each in settings.get(key, ()))]
    if unknown := _unknown_classes(splits[name].labels, known, notes):
        settings["omit_classes"] = [*settings.get("omit_classes", ()), *unknown]

    pipeline = [*image_steps(cfg), dict(type="PackDetInputs", meta_keys=_META)]
    dataset = dict(settings, type="WLUDataset", test_mode=True, pipeline=pipeline)
    dataset["stretch_deep_images"] = stretches_deep_images(cfg)
    dataset["metainfo"] = dict(classes=tuple(classes))
    evaluator = dict(settings, type="WLUCocoMetric", img_dir=settings["data_prefix"]["img"])
    del evaluator["data_prefix"]
    for stage in ("val", "test"):
        sampler = dict(type="DefaultSampler", shuffle=False)
        cfg[f"{stage}_dataloader"] = dict(batch_size=1, sampler=sampler, dataset=dataset)
        cfg[f"{stage}_evaluator"], cfg[f"{stage}_cfg"] = evaluator, {}
    cfg.pop("calib_dataloader", None)
    return notes


def _check_map(rename: Mapping[str, str], labels: Labels, classes: Sequence[str]) -> None:
    sides = (("labels have", rename, labels.category_ids), ("model has", rename.values(), classes))
    for owner, given, names in sides:
        if wrong := [name for name in given if name_key(name) not in map(name_key, names)]:
            raise ValueError(f"--map: the {owner} no class {wrong[0]!r}, only {list(names)}.")


def _unknown_classes(labels: Labels, known: Sequence[str], notes: list[str]) -> list[str]:
    """Return the labels' classes that the model lacks, and add a note on them."""
    counts, keys = labels.class_counts(), set(map(name_key, known))
    unknown = sorted(name for name in counts if name_key(name) not in keys)
    advice = "If the model has another name for one, add --map LABEL=CLASS."
    if unknown and len(unknown) == len(counts):
        raise ValueError(
            f"{labels.source}: none of its classes, {unknown}, is the model's. {advice}"
        )
    if unknown:
        boxes = sum(counts[name] for name in unknown)
        notes.append(f"The model lacks {unknown}, so {boxes:,} boxes are left out. {advice}")
    return unknown
