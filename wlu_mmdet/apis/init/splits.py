"""Check the images of a dataset, and create its validation and calibration splits."""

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
# With 1,500 calibration boxes, the coverage of 90% intervals is accurate to one or two points.
_CALIBRATION_BOXES, _MIN_CALIBRATION_BOXES, _MAX_CALIBRATION_SHARE = 1500, 200, 0.12
DEEP = "16-bit images, each stretched to its own range"


@dataclass
class Part(Split):
    """A fixed random share of a split: ``part=(0, 0.2)`` is a fifth, and ``(0.2, 1)`` the rest."""

    part: tuple[float, float] = (0, 1)

    @property
    def images(self) -> list[LabelledImage]:
        """The images in this share."""
        low, high = self.part
        images = self.labels.images
        return images if high - low >= 1 else [i for i in images if low <= draw(i.name) < high]

    def paths(self) -> set[Path]:
        """Return the paths of the images, with symbolic links resolved."""
        resolve = functools.cache(Path.resolve)
        paths = (self.folder / image.name for image in self.images)
        return {p.resolve() if p.is_symlink() else resolve(p.parent) / p.name for p in paths}

    def cut(self, count: int) -> "Part":
        """Remove about ``count`` images from this part, and return them as a new part."""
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
        """Return the ``WLUDataset`` arguments that select these images."""
        return self.settings if self.part == (0, 1) else dict(self.settings, part=self.part)


def check_images(split: Split) -> Part:
    """Return the whole split as a ``Part``. Raise ``LabelError`` if an image cannot be decoded."""
    labels, folder = split.labels, split.folder
    if not labels.images:
        raise LabelError(labels.source, "", "it has no images.")
    paths = inspect_images(labels, [folder / image.name for image in labels.images])

    def is_16_bit(path: Path) -> bool:
        try:
            return read_image(path).dtype != np.uint8
        except ValueError as error:
            raise LabelError(labels.source, path.name, str(error)) from None

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        depths = tqdm(
            pool.map(is_16_bit, paths), "Checking images", len(paths), leave=False, mininterval=1
        )
        labels.notes += Counter({DEEP: sum(depths)})
    return Part(split.settings, labels)


def cut_splits(splits: dict[str, Part], notes: list[str]) -> None:
    """Hold out training images as ``val`` if it is missing, and as ``calib`` if there are enough.

    ``splits`` is changed in place, and messages for the user are appended to ``notes``.
    """
    train = splits["train"]
    trained_on = train.paths()
    for name in [name for name in splits if name != "train"]:
        if (paths := splits[name].paths()) == trained_on:
            notes.append(f"The {name} split equals the training split, and is left out.")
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
        notes.append("Too little data for a calibration split, so `wlu calibrate` will use `val`.")
