"""The steps of ``wlu init``, in order."""

import math
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import jinja2
import numpy as np
import torch
from mmengine.config import Config
from mmengine.device import get_device

from ...core.files import require_free, write_json, write_text
from ...datasets.discovery import find_splits
from ...datasets.labels import LabelError, name_key
from ...engine.configs.files import load_config
from ...engine.configs.text import config_text, python_literal
from ...engine.devices import require_usable_gpu, usable_device
from ...report.tables import Table
from .classes import Classes, choose_classes
from .pace import seconds_per_step, validation_steps
from .recipe import Recipe, choose_recipe, relative_sizes
from .splits import DEEP, Part, check_images, cut_splits
from .start import Start


def init(
    train: Path,
    out: Path,
    val: Path | None = None,
    images: Path | None = None,
    device: str | None = None,
    overwrite: bool = False,
    start: Start | None = None,
    minutes: float | None = None,
    classes: Sequence[str] = (),
    ignore: Sequence[str] = (),
    scenes: str | None = None,
) -> str:
    """Inspect a dataset and write a config that trains on it.

    Args:
        train: The training labels, or a dataset's folder or ``data.yaml`` with all its splits.
        out: The ``.py`` file to write.
        val: The validation labels. If none are found, training images are held out.
        images: The image folder, if it cannot be found from the labels.
        device: The device that will train. By default, the best one on this machine.
        overwrite: Replace ``out`` if it exists.
        start: A detector to fine-tune.
        minutes: How long training should take on this machine.
        classes: The classes to learn, in this order. By default, all.
        ignore: Classes whose boxes are neither objects nor background.
        scenes: The pattern that names scenes, as in ``calibrate``.

    Returns:
        A report of the data and the training plan, for the user to read.
    """
    if out.suffix != ".py":
        raise ValueError(f"--out must be a .py file, not {out}.")
    require_free(out, _scenes_file(out), overwrite=overwrite)
    if minutes is not None and not 0 < minutes < math.inf:
        raise ValueError(f"--minutes must be positive, not {minutes:g}.")
    if device is None:
        require_usable_gpu()  # else a broken driver would silently give a CPU config
    device_type = torch.device(device or get_device()).type
    try:
        local_device = usable_device(device)
    except ValueError:  # the config may be for another machine
        if minutes:
            raise
        local_device = None
    found, notes = find_splits(train, val, images)
    if "train" not in found:
        if len(found) > 1:
            raise LabelError(
                train, "", " ".join(["it has no training split. Give --train.", *notes])
            )
        name, only = found.popitem()
        found["train"] = only
        notes.append(f"`{name}` is the only split, so it is trained on.")
    splits = {name: check_images(split) for name, split in found.items()}
    notes += [
        f"{split.labels.source}, `{name}`: {count:,} {note}."
        for name, split in splits.items()
        for note, count in split.labels.notes.items()
    ]
    chosen = choose_classes(splits, classes, ignore, notes)
    cut_splits(splits, notes, scenes)

    training = chosen.only_learnt(splits["train"].images)
    if not relative_sizes(training):
        raise LabelError(splits["train"].labels.source, "", "it has no boxes to train on.")
    recipe = choose_recipe(training, device_type != "cpu", start.parameters if start else None)
    limits = _test_limits(splits, chosen, notes)
    duration = f"There is no {device_type} device here, so the training time was not measured."
    if local_device:
        with tempfile.TemporaryDirectory() as folder:
            _write_config(draft := Path(folder, "draft.py"), recipe, splits, chosen, limits, start)
            seconds = seconds_per_step(load_config(draft), splits["train"], local_device)
        validation_cost = validation_steps(len(splits["val"].images), recipe.batch_size)
        if minutes:
            recipe.iterations = max(int(60 * minutes / seconds - validation_cost), 20)
        estimate = seconds * (recipe.iterations + validation_cost) / 60
        duration = (
            f"That takes about {estimate:,.1f} minutes on this {device_type}. "
            "Change it with --minutes."
        )
    report = _report(splits, chosen.learnt, recipe, notes, start)
    _write_config(out, recipe, splits, chosen, limits, start)
    return f"{report}\n{duration}"


def _test_limits(splits: dict[str, Part], classes: Classes, notes: list[str]) -> dict[str, int]:
    """Return the ``test_cfg`` limits that crowded images need, with room for false positives."""
    images = (image for split in splits.values() for image in classes.only_learnt(split.images))
    most = max(sum(not box.crowd for box in image.boxes) for image in images)
    limit = 100 * math.ceil(1.5 * most / 100)
    if limit <= 100:
        return {}
    notes.append(f"An image has {most:,} objects, so `max_per_img` is {limit:,}.")
    return dict(nms_pre=10 * limit, max_per_img=limit)


def _scenes_file(config: Path) -> Path:
    return config.with_suffix(".scenes.json")


def _write_config(
    out: Path,
    recipe: Recipe,
    splits: dict[str, Part],
    classes: Classes,
    limits: dict[str, int],
    start: Start | None,
) -> None:
    data = {name: split.dataset(_scenes_file(out)) for name, split in splits.items()}
    deep = any(split.labels.notes[DEEP] for split in splits.values())
    model = start and Config(dict(model=dict(start.model(len(classes.learnt)), _delete_=True)))
    if model:
        test_cfg = model.model.test_cfg
        # A missing or negative limit means no limit, so it is not raised.
        test_cfg.update(
            {k: limit for k, limit in limits.items() if 0 <= test_cfg.get(k, -1) < limit}
        )
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), trim_blocks=True)
    templates.filters["py"] = python_literal
    text = templates.get_template("config.py.jinja").render(
        recipe=recipe,
        start=start,
        model=model and config_text(model),
        classes=classes.learnt,
        left_out=classes.settings(),
        limits=limits,
        data=data,
        loader="LoadImageAnyDepth" if deep else "LoadImageFromFile",
    )
    if "scenes" in data["train"]:
        write_json(_scenes_file(out), splits["train"].scenes)
    write_text(out, text.rstrip() + "\n")


def _report(
    splits: dict[str, Part],
    classes: tuple[str, ...],
    recipe: Recipe,
    notes: list[str],
    start: Start | None,
) -> str:
    images = {name: split.images for name, split in splits.items()}
    counts = [Counter(name_key(b.name) for i in part for b in i.boxes) for part in images.values()]
    sizes: dict[str, list[float]] = {name_key(name): [] for name in classes}
    for name, values in relative_sizes(images["train"]).items():
        sizes.setdefault(name_key(name), []).extend(values)
    rows = [["Images", *(f"{len(part):,}" for part in images.values()), ""]]
    for name in classes:
        sides = np.percentile(sizes[name_key(name)] or [0], [5, 50, 95]) * recipe.size
        boxes = [f"{count[name_key(name)]:,}" for count in counts]
        rows.append([repr(name), *boxes, " / ".join(f"{side:.0f}" for side in sides)])
    table = Table(
        "What was found", ["", *images, "Shorter side at the input, px (5 / 50 / 95%)"], rows
    )
    crops = f", on crops of {recipe.crop} px" if recipe.crop else ""
    model = start.checkpoint if start else recipe.base
    plan = (
        f"The config trains {model} at {recipe.size} px{crops}, for {recipe.iterations:,} "
        f"iterations of {recipe.batch_size} images."
    )
    return "\n".join([table.markdown(), *notes, plan])
