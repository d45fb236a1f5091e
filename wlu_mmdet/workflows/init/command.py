"""The steps of ``wlu init``, in order."""

import math
import tempfile
from collections import Counter
from pathlib import Path

import jinja2
import numpy as np
import torch
from mmengine.config import Config
from mmengine.device import get_device

from ...compat.devices import usable_device
from ...data.formats import yolo
from ...data.labels import LabelError, match_classes, name_key
from ...files import require_free, write_text
from ...report.tables import Table
from ..common.configs import config_text, load_config, python_literal
from .pace import seconds_per_step, validation_steps
from .recipe import Recipe, choose_recipe, relative_sizes
from .sources import find_splits
from .splits import DEEP, Split, cut_splits, open_split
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
) -> str:
    """Write a config to ``out``, and return a report of what was found.

    Args:
        train: Labels, or a dataset's folder or ``data.yaml``, in which the splits are found.
        start: A detector to fine-tune.
        minutes: How long the training should take here.
    """
    if out.suffix != ".py":
        raise ValueError(f"--out must be a .py file, not {out}.")
    require_free(out, overwrite=overwrite)
    if minutes is not None and not 0 < minutes < math.inf:
        raise ValueError(f"--minutes must be positive, not {minutes:g}.")
    kind = torch.device(device or get_device()).type
    try:
        here = usable_device(device)
    except ValueError:  # the config may be for another machine
        if minutes:
            raise
        here = None
    sources = find_splits(train)
    if val:
        found = find_splits(val)
        sources["val"] = found.get("val", found["train"])
    notes = []
    if (test := sources.get("test")) and test.split and not yolo.has_split(test.path, test.split):
        del sources["test"]  # Roboflow names one even if it exports none
        notes.append(f"{test.path}: its `{test.split}` does not exist, and is left out.")
    splits: dict[str, Split] = {
        name: open_split(sources[name], images)
        for name in ("train", "val", "test")
        if name in sources
    }
    notes += [
        f"{s.source.path}: {n} {note}."
        for s in splits.values()
        for note, n in s.labels.notes.items()
    ]
    classes = _classes(splits, notes)
    cut_splits(splits, notes)

    if not relative_sizes(splits["train"].images):
        raise LabelError(sources["train"].path, "", "it has no boxes to train on.")
    recipe = choose_recipe(splits["train"].images, kind != "cpu", pretrained=bool(start))
    pace = f"There is no {kind} device here, so the time that it takes was not measured."
    if here:
        with tempfile.TemporaryDirectory() as folder:
            write_text(draft := Path(folder, "draft.py"), _config(recipe, splits, classes, start))
            seconds = seconds_per_step(load_config(draft), splits["train"], here)
        extra = validation_steps(len(splits["val"].images), recipe.batch_size)
        if minutes:
            recipe.iterations = max(int(60 * minutes / seconds - extra), 20)
        estimate = seconds * (recipe.iterations + extra) / 60
        pace = f"That takes about {estimate:,.1f} minutes on this {kind}; --minutes sets another."
    report = _report(splits, classes, recipe, notes, start)
    write_text(out, _config(recipe, splits, classes, start))
    return f"{report}\n{pace}"


def _config(
    recipe: Recipe, splits: dict[str, Split], classes: tuple[str, ...], start: Start | None
) -> str:
    deep = any(split.labels.notes[DEEP] for split in splits.values())
    model = start and Config(dict(model=dict(start.model(len(classes)), _delete_=True)))
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), trim_blocks=True)
    templates.filters["py"] = python_literal
    text = templates.get_template("config.py.jinja").render(
        recipe=recipe,
        start=start,
        model=model and config_text(model),
        classes=classes,
        data={name: split.settings() for name, split in splits.items()},
        loader="LoadImageAnyDepth" if deep else "LoadImageFromFile",
    )
    return text.rstrip() + "\n"


def _classes(splits: dict[str, Split], notes: list[str]) -> tuple[str, ...]:
    """List the classes that have training boxes, in the file's order, with spellings merged."""
    labels = splits["train"].labels
    counts, spellings = labels.class_counts(), dict[str, str]()
    for name in labels.category_ids:
        if not counts[name]:
            notes.append(f"Class {name!r} has no training boxes, and is left out.")
        elif (kept := spellings.setdefault(name_key(name), name.strip())) != name:
            notes.append(f"Class {name!r} is read as {kept!r}.")
    classes = tuple(spellings.values())
    for split in splits.values():
        for name in sorted(
            split.labels.class_counts().keys() - match_classes(split.labels, classes).keys()
        ):
            notes.append(
                f"{split.source.path}: its boxes of {name!r} are left out: no training box is."
            )
    return classes


def _report(
    splits: dict[str, Split],
    classes: tuple[str, ...],
    recipe: Recipe,
    notes: list[str],
    start: Start | None,
) -> str:
    images = {name: split.images for name, split in splits.items()}
    counts = [Counter(name_key(b.name) for i in part for b in i.boxes) for part in images.values()]
    sizes: dict[str, list[float]] = {name_key(name): [] for name in classes}
    for name, values in relative_sizes(images["train"]).items():
        sizes[name_key(name)] += values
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
