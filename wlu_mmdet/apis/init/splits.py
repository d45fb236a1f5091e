"""Check the images of a dataset, and create its validation and calibration splits."""

import functools
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from ...core.labelled import objects_table
from ...core.scenes import (
    MIN_SCENES,
    Appearance,
    find_scenes,
    natural_key,
    relative_names,
)
from ...datasets.dataset import draw
from ...datasets.discovery import Split
from ...datasets.images import read_image, thumbnail
from ...datasets.inspection import inspect_images
from ...datasets.labels import Box, LabelError, LabelledImage

_VAL_SHARE = 0.15
_STRETCHES = 20  # into which too few scenes are cut
# With 1,500 calibration boxes, the coverage of 90% intervals is accurate to one or two points.
_CALIBRATION_BOXES, _MIN_CALIBRATION_BOXES, _MAX_CALIBRATION_SHARE = 1500, 200, 0.12
DEEP = "16-bit images, each stretched to its own range"


@dataclass
class Part(Split):
    """A fixed random share of a split: ``part=(0, 0.2)`` is a fifth, and ``(0.2, 1)`` the rest."""

    part: tuple[float, float] = (0, 1)
    thumbnails: Any = None  # (images, THUMBNAIL ** 2) of the whole split
    scenes: dict[str, str] = field(default_factory=dict)  # by image name, where it has company

    @property
    def images(self) -> list[LabelledImage]:
        """The images in this share."""
        low, high = self.part
        images = self.labels.images
        return images if high - low >= 1 else [i for i in images if low <= self._draw(i) < high]

    def _draw(self, image: LabelledImage) -> float:
        return draw(self.scenes.get(image.name, image.name))

    def scene_count(self) -> int:
        """Return the number of scenes in this share."""
        return len({self.scenes.get(image.name, image.name) for image in self.images})

    def group_scenes(self, pattern: str | None, notes: list[str]) -> None:
        """Find the split's scenes, so that no cut goes through one."""
        images = self.labels.images
        objects = objects_table([list(map(_as_instance, image.boxes)) for image in images])
        limits = np.array([[*(image.size or (1, 1))] * 2 for image in images])
        names = relative_names([image.name for image in images])
        found = find_scenes(names, Appearance.of(objects, limits, self.thumbnails), pattern)
        notes.append(f"Training data: {found}")
        ids = found.ids
        if found.total < min(MIN_SCENES, len(images)):
            notes.append(
                "That is too few to hold out whole scenes, so stretches of them are held out. "
                "Validation will be too optimistic, and intervals need images of more scenes."
            )
            order = np.lexsort((np.array([*map(natural_key, names)]), ids))
            ids = order.argsort() * min(_STRETCHES, len(images)) // len(images)
        _, first, ids, sizes = np.unique(ids, True, True, True)
        self.scenes = {
            image.name: images[first[scene]].name
            for image, scene in zip(images, ids, strict=True)
            if sizes[scene] > 1
        }

    def paths(self) -> set[Path]:
        """Return the paths of the images, with symbolic links resolved."""
        resolve = functools.cache(Path.resolve)
        paths = (self.folder / image.name for image in self.images)
        return {p.resolve() if p.is_symlink() else resolve(p.parent) / p.name for p in paths}

    def cut(self, count: float) -> "Part":
        """Remove whole scenes of about ``count`` images, and return them as a new part."""
        draws, sizes = np.unique([self._draw(image) for image in self.images], return_counts=True)
        if len(draws) < 2:
            raise LabelError(self.labels.source, "", "its images are too few to split. Give --val.")
        last_kept = np.abs(sizes.sum() - sizes.cumsum()[:-1] - count).argmin()
        below, above = draws[last_kept : last_kept + 2].tolist()
        middles = (round((below + above) / 2, digits) for digits in range(2, 12))
        middle = next(value for value in middles if below < value <= above)
        high, self.part = self.part[1], (self.part[0], middle)
        return replace(self, part=(middle, high))

    def dataset(self, scenes_file: Path) -> dict[str, Any]:
        """Return the ``WLUDataset`` arguments that select these images."""
        if self.part == (0, 1):
            return self.settings
        scenes = dict(scenes=str(scenes_file.absolute())) if self.scenes else {}
        return dict(self.settings, part=self.part, **scenes)


def _as_instance(box: Box) -> dict[str, Any]:
    corners = [box.x, box.y, box.x + box.width, box.y + box.height]
    return dict(bbox=corners, bbox_label=0, ignore_flag=box.crowd)


def check_images(split: Split) -> Part:
    """Return the whole split as a ``Part``. Raise ``LabelError`` if an image cannot be decoded."""
    labels, folder = split.labels, split.folder
    if not labels.images:
        raise LabelError(labels.source, "", "it has no images.")
    paths = inspect_images(labels, [folder / image.name for image in labels.images])

    def look_at(path: Path) -> tuple[bool, np.ndarray]:
        """Return whether an image has 16 bits, and its thumbnail."""
        try:
            pixels = read_image(path)
        except ValueError as error:
            raise LabelError(labels.source, path.name, str(error)) from None
        return pixels.dtype != np.uint8, thumbnail(pixels)

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        seen = tqdm(pool.map(look_at, paths), "Checking images", len(paths), False, mininterval=1)
        depths, thumbnails = zip(*seen, strict=True)
    labels.notes += Counter({DEEP: sum(depths)})
    return Part(split.settings, labels, thumbnails=np.stack(thumbnails))


def cut_splits(splits: dict[str, Part], notes: list[str], scenes: str | None) -> None:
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
    train.group_scenes(scenes, notes)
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
        # Take more than that if it gives enough scenes, but never over a third of the images.
        for more in np.linspace(count, len(train.images) / 3, 8 if train.scenes else 1):
            rest = replace(train)
            if rest.scene_count() > 1 and (calib := rest.cut(more)).scene_count() >= MIN_SCENES:
                splits.update(train=rest, calib=calib)
                return
    notes.append("Too little data for a calibration split, so `wlu calibrate` will use `val`.")
