"""Check the images of a dataset's splits, and cut those that it lacks."""

import functools
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from ...datasets.dataset import draw
from ...datasets.discovery import Split
from ...datasets.images import read_image
from ...datasets.inspection import inspect_images
from ...datasets.labels import LabelError, LabelledImage

_VAL_SHARE = 0.15
# Boxes to set aside: enough for 90% intervals to land within a point or two, if the data allow.
_CALIBRATION_BOXES, _MIN_CALIBRATION_BOXES, _MAX_CALIBRATION_SHARE = 1500, 200, 0.12
DEEP = "16-bit images, each stretched to its own range"


@dataclass
class Part(Split):
    """The images of a split whose seeded random number lies in a range."""

    part: tuple[float, float] = (0, 1)

    @property
    def images(self) -> list[LabelledImage]:
        low, high = self.part
        images = self.labels.images
        return images if high - low >= 1 else [i for i in images if low <= draw(i.name) < high]

    def paths(self) -> set[Path]:
        """Return where the images really are, behind any links."""
        resolve = functools.cache(Path.resolve)
        paths = (self.folder / image.name for image in self.images)
        return {p.resolve() if p.is_symlink() else resolve(p.parent) / p.name for p in paths}

    def cut(self, count: int) -> "Part":
        """Give up about ``count`` images, and return them as a split of their own."""
        draws = sorted(draw(image.name) for image in self.images)
        above = draws[-max(count, 1)]
        if above == draws[0]:
            raise LabelError(self.labels.source, "", "its images are too few to split. Give --val.")
        below = max(value for value in draws if value < above)
        middles = (round((below + above) / 2, digits) for digits in range(2, 12))
        middle = next(value for value in middles if below < value <= above)
        high, self.part = self.part[1], (self.part[0], middle)
        return replace(self, part=(middle, high))

    def dataset(self) -> dict[str, Any]:
        return self.settings if self.part == (0, 1) else dict(self.settings, part=self.part)


def check_images(split: Split) -> Part:
    """Decode every image of a split."""
    labels, folder = split.labels, split.folder
    if not labels.images:
        raise LabelError(labels.source, "", "it has no images.")
    paths = [folder / image.name for image in labels.images]
    inspect_images(labels, paths)

    def is_deep(path: Path) -> bool:
        try:
            return read_image(path).dtype != np.uint8
        except ValueError as error:
            raise LabelError(labels.source, path.name, str(error)) from None

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        depths = tqdm(
            pool.map(is_deep, paths), "Checking images", len(paths), leave=False, mininterval=1
        )
        labels.notes += Counter({DEEP: sum(depths)})
    return Part(split.settings, labels)


def cut_splits(splits: dict[str, Part], notes: list[str]) -> None:
    """Make sure of a validation split, and set calibration images aside if there are enough."""
    train = splits["train"]
    trained_on = train.paths()
    for name in [name for name in splits if name != "train"]:
        if (paths := splits[name].paths()) == trained_on:
            notes.append(f"The {name} split is the training split again, and is left out.")
            del splits[name]
        elif shared := sorted(paths & trained_on):
            cause = f"it is a training image too, as {len(shared)} of `{name}` are. Keep it in one."
            raise LabelError(splits[name].labels.source, shared[0].name, cause)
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
