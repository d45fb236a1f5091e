"""``wlu init``: from a user's own labels to a config."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import torch
from tqdm import tqdm

from ...data.dataset import draw
from ...data.formats import coco, read_labels
from ...data.images import read_image
from ...data.inspection import inspect_images
from ...data.labels import LabelError, LabelledImage, Labels, match_classes, name_key
from ...files import require_free, write_text
from ...report.tables import Table
from ..common.configs import python_literal
from .recipe import Recipe, choose_recipe, relative_sizes
from .sources import Source, find_splits

_VAL_SHARE = 0.15
# Boxes to set aside: enough for 90% intervals to land within a point or two, if the data allow.
_CALIBRATION_BOXES, _MIN_CALIBRATION_BOXES, _MAX_CALIBRATION_SHARE = 1500, 200, 0.12
_DEEP = "16-bit images, each stretched to its own range"


@dataclass
class _Split:
    source: Source
    labels: Labels
    folder: Path
    part: tuple[float, float] = (0, 1)

    @property
    def images(self) -> list[LabelledImage]:
        low, high = self.part
        return [image for image in self.labels.images if low <= draw(image.name) < high]

    def paths(self) -> set[Path]:
        return {(self.folder / image.name).resolve() for image in self.images}

    def cut(self, count: int) -> "_Split":
        """Give up about ``count`` images, and return them as a split of their own."""
        draws = sorted(draw(image.name) for image in self.images)
        above = draws[-max(count, 1)]
        if above == draws[0]:
            raise LabelError(self.source.path, "", "its images are too few to split. Give --val.")
        below = max(value for value in draws if value < above)
        middles = (round((below + above) / 2, digits) for digits in range(2, 12))
        middle = next(value for value in middles if below < value <= above)
        high, self.part = self.part[1], (self.part[0], middle)
        return replace(self, part=(middle, high))

    def settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = dict(ann_file=str(self.source.path.resolve()))
        if self.source.split:
            settings["split"] = self.source.split
        settings["data_prefix"] = dict(img=str(self.folder.resolve()))
        return settings if self.part == (0, 1) else dict(settings, part=self.part)


def init(
    train: Path,
    out: Path,
    val: Path | None = None,
    images: Path | None = None,
    device: str | None = None,
    overwrite: bool = False,
) -> str:
    """Write a config to ``out``, and return a report of what was found.

    Args:
        train: Labels, or a dataset's folder or ``data.yaml``, in which the splits are found.
    """
    if out.suffix != ".py":
        raise ValueError(f"--out must be a .py file, not {out}.")
    require_free(out, overwrite=overwrite)
    sources = find_splits(train)
    if val:
        found = find_splits(val)
        sources["val"] = found.get("val", found["train"])
    splits = {
        name: _open(sources[name], images) for name in ("train", "val", "test") if name in sources
    }
    notes = [
        f"{s.source.path}: {n} {note}."
        for s in splits.values()
        for note, n in s.labels.notes.items()
    ]
    classes = _classes(splits, notes)
    _cut_splits(splits, notes)

    gpu = device != "cpu" if device else torch.cuda.is_available()
    if not relative_sizes(splits["train"].images):
        raise LabelError(sources["train"].path, "", "it has no boxes to train on.")
    recipe = choose_recipe(splits["train"].images, gpu)
    deep = any(split.labels.notes[_DEEP] for split in splits.values())
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), trim_blocks=True)
    templates.filters["py"] = python_literal
    text = templates.get_template("config.py.jinja").render(
        recipe=recipe,
        gpu=gpu,
        classes=classes,
        data={name: split.settings() for name, split in splits.items()},
        loader="LoadImageAnyDepth" if deep else "LoadImageFromFile",
    )
    report = _report(splits, classes, recipe, notes)
    write_text(out, text + "\n")
    return report


def _open(source: Source, folder: Path | None) -> _Split:
    """Read a split, and decode every image of it."""
    labels = read_labels(*source, folder)
    folder = labels.folder or coco.find_images(labels)
    if not labels.images:
        raise LabelError(source.path, "", "it has no images.")
    paths = [folder / image.name for image in labels.images]
    inspect_images(labels, paths)

    def is_deep(path: Path) -> bool:
        try:
            return read_image(path).dtype != np.uint8
        except ValueError as error:
            raise LabelError(source.path, path.name, str(error)) from None

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        depths = tqdm(
            pool.map(is_deep, paths), "Checking images", len(paths), leave=False, mininterval=1
        )
        labels.notes += Counter({_DEEP: sum(depths)})
    return _Split(source, labels, folder)


def _classes(splits: dict[str, _Split], notes: list[str]) -> tuple[str, ...]:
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


def _cut_splits(splits: dict[str, _Split], notes: list[str]) -> None:
    """Make sure of a validation split, and set calibration images aside if there are enough."""
    train = splits["train"]
    for name in [name for name in splits if name != "train"]:
        if splits[name].paths() == train.paths():
            notes.append(f"The {name} split is the training split again, and is left out.")
            del splits[name]
        elif shared := sorted(splits[name].paths() & train.paths()):
            cause = f"it is a training image too, as {len(shared)} of this split are."
            raise LabelError(splits[name].source.path, shared[0].name, cause)
    if "val" not in splits:
        splits["val"] = train.cut(round(_VAL_SHARE * len(train.images)))
        notes.append(
            "There was no validation split, so a seeded one was cut from the training data."
        )

    boxes = sum(len(image.boxes) for image in train.images)
    share = min(_CALIBRATION_BOXES / max(boxes, 1), _MAX_CALIBRATION_SHARE)
    if (
        share * boxes >= _MIN_CALIBRATION_BOXES
        and (count := round(share * len(train.images))) >= 10
    ):
        splits["calib"] = train.cut(count)
    else:
        notes.append("The data are too few to set images aside, so `wlu calibrate` will use `val`.")


def _report(
    splits: dict[str, _Split], classes: tuple[str, ...], recipe: Recipe, notes: list[str]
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
    plan = (
        f"The config trains {recipe.base} at {recipe.size} px{crops}, for {recipe.iterations:,} "
        f"iterations of {recipe.batch_size} images."
    )
    return "\n".join([table.markdown(), *notes, plan])
