"""A COCO results file from any detector, with the COCO file that describes its images."""

import contextlib
import gc
import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from ..core.labelled import LabelledBoxes, objects_table
from ..core.scenes import relative_names
from ..core.table import BoxTable, ImageSizes
from ..core.user_boxes import box_format_problem
from .discovery.pairing import place_images
from .formats import coco
from .formats.reading import read_bytes
from .labels import ClassMap, LabelError, Labels, drop_stray_boxes, instances_of, name_key

_KEYS = ("image_id", "category_id", "score", "bbox")


@dataclass
class ResultsFile:
    """Detections and ground truth. Their labels are indices into ``classes``."""

    labelled: LabelledBoxes
    labels: Labels
    classes: list[str]
    category_ids: list[Any]  # of each class, as the files write them

    def find_images(self, folder: str | Path | None) -> list[Path]:
        """Return each image's path: in ``folder``, or else near the labels. It need not exist."""
        # Images are optional, so unless their folder was named, ambiguous ones count as missing.
        with contextlib.suppress(*[LabelError] * (not folder)):
            place_images(self.labels, Path(folder) if folder else None)
        paths = [(self.labels.folder or Path()) / image.name for image in self.labels.images]
        if folder and not any(map(Path.is_file, paths)):
            raise FileNotFoundError(f"{folder} has none of the images, such as {paths[0].name}.")
        return paths

    def picture(self, number: int, path: Path) -> np.ndarray | None:
        """Return an image's (H, W, 3) BGR pixels to draw on, without the need for OpenCV.

        Return None if the file is missing or damaged, or has another size than its labels say.
        """
        with contextlib.suppress(OSError, Image.DecompressionBombError), Image.open(path) as opened:
            image: Any = ImageOps.exif_transpose(opened)
            if image.mode.startswith(("I", "F")):  # more than 8 bits
                values = np.asarray(image, np.float32)
                image = Image.fromarray((values - values.min()) * 255 / (np.ptp(values) or 1))
            if image.size == self.labels.images[number].size:
                return np.asarray(image.convert("RGB"))[..., ::-1]
        return None

    def fingerprints(self) -> list[int | None]:
        """Return a checksum of each image's detections, or None for an image that has none."""
        boxes = self.labelled.boxes.numpy()
        starts = boxes.images.searchsorted(np.arange(1, len(self.labelled)))
        parts = np.split(np.column_stack([boxes.bboxes, boxes.scores]), starts)
        return [zlib.crc32(part.tobytes()) if len(part) else None for part in parts]


def read_results(
    results: str | Path,
    labels: str | Path,
    fitted_for: Mapping[str, Any] | None = None,
    scenes: str | None = None,
) -> ResultsFile:
    """Read a results file, and refuse one whose ids, scores or boxes cannot be right.

    Args:
        results: A list of ``image_id``, ``category_id``, ``bbox`` and ``score``.
        labels: A COCO file with the images' ids and sizes. Annotations are optional.
        fitted_for: The ``settings`` of a calibrator. Classes are then numbered as it has them, and
            ``labels`` needs no categories.
        scenes: The pattern of ``--scenes``.

    Returns:
        The detections, sorted by image and then by descending score, with the ground truth.
    """
    results, source = Path(results), Path(labels)
    if source.suffix.lower() != ".json":
        raise LabelError(
            source, "", "a results file needs COCO labels (.json), which give the ids."
        )
    image_ids, category_ids, scores, boxes = _read_columns(results)
    known = coco.read(source, needs_categories=not fitted_for)
    drop_stray_boxes(known)
    if unsized := next((image for image in known.images if not image.size), None):
        raise LabelError(source, unsized.name, "it has no width and height.")
    sizes = ImageSizes.assumed([image.size for image in known.images])  # type: ignore[misc]

    defined_in = source if known.names_by_id else "the calibration"
    classes, ids = _classes(known, fitted_for or {})
    places = {name_key(name): index for index, name in enumerate(classes)}
    by_id = {key: places[name_key(name)] for key, name in known.names_by_id.items()}
    numbers = {coco.id_key(image.id): number for number, image in enumerate(known.images)}
    images = _look_up(image_ids, numbers, "image_id", results, source)
    indices = _look_up(category_ids, by_id, "category_id", results, defined_in)

    corners = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
    problem = box_format_problem(corners, scores)
    if problem := problem or _misplaced(boxes, sizes.limits.numpy()[images, :2]):
        raise LabelError(results, "", problem)
    columns = (images, corners.astype(np.float32), scores.astype(np.float32), indices)
    class_map = ClassMap({name: places[name_key(name)] for name in known.category_ids}, set(), 0)
    objects = objects_table([instances_of(image, class_map) for image in known.images])
    detections = BoxTable(*map(torch.from_numpy, columns)).sorted()
    names = relative_names([image.name for image in known.images])
    labelled = LabelledBoxes(detections, sizes, objects).with_scenes(names, scenes)
    return ResultsFile(labelled, known, classes, ids)


def _read_columns(file: Path) -> tuple[tuple, tuple, np.ndarray, np.ndarray]:
    """Return the image ids, the category ids, the (N,) scores and the (N, 4) x, y, w, h."""
    gc.disable()  # which would look through millions of new objects again and again
    try:  # tuples take a third of the memory of dicts
        records = json.loads(read_bytes(file), object_hook=lambda each: tuple(map(each.get, _KEYS)))
    except (ValueError, RecursionError) as error:
        raise LabelError(file, "", f"it is not JSON in UTF-8 ({error}).") from None
    finally:
        gc.enable()
    if type(records) is not list:
        cause = (
            "it is not a COCO results file, which is a list. Give the results before the labels."
        )
        raise LabelError(file, "", cause)
    if not records:
        raise LabelError(file, "", "it has no detections.")
    for index, record in enumerate(records):
        if type(record) is not tuple or None in record:
            key = _KEYS[record.index(None) if type(record) is tuple else 0]
            raise LabelError(file, f"record {index}", f"it lacks {key!r}.")
    image_ids, category_ids, scores, boxes = zip(*records, strict=True)
    try:
        count = len(records)
        numbers = np.array(scores, float).reshape(count), np.array(boxes, float).reshape(count, 4)
    except (TypeError, ValueError):
        raise LabelError(file, "", "each score must be one number, and each bbox four.") from None
    return image_ids, category_ids, *numbers


def _classes(labels: Labels, fitted_for: Mapping[str, Any]) -> tuple[list[str], list[Any]]:
    """Return the names and ids of the classes: the calibrator's first, and then any others."""
    ids = list(fitted_for.get("labels", ()))
    names = fitted_for.get("classes") or [
        labels.names_by_id.get(coco.id_key(i), str(i)) for i in ids
    ]
    if not labels.names_by_id:
        labels.names_by_id = dict(zip(map(coco.id_key, ids), names, strict=True))
    classes = {name_key(name): (name, each) for name, each in zip(names, ids, strict=True)}
    if classes and not classes.keys() & set(map(name_key, labels.names_by_id.values())):
        cause = f"it has none of the calibration's classes, such as {names[0]!r}."
        raise LabelError(labels.source, "", cause)
    classes |= {name_key(name): (name, each) for name, each in labels.category_ids.items()}
    return [name for name, _ in classes.values()], [each for _, each in classes.values()]


def _look_up(
    ids: tuple, places: Mapping[str, int], key: str, file: Path, labels: Any
) -> np.ndarray:
    if list in set(map(type, ids)):
        raise LabelError(file, "", f"each {key} must be one number or text.")
    cache = {each: places.get(coco.id_key(each), -1) for each in set(ids)}
    found = np.array(list(map(cache.get, ids)))
    if count := int((found < 0).sum()):
        index, examples = int(found.argmin()), ", ".join(list(places)[:3])
        cause = (
            f"its {key}, {ids[index]!r}, is not in {labels}, whose ids begin with {examples}. "
            f"{count:,} of {len(ids):,} detections have such an id. Are the labels of another "
            "split, or do the ids count from another start?"
        )
        raise LabelError(file, f"record {index}", cause)
    return found


def _misplaced(boxes: np.ndarray, image_sizes: np.ndarray) -> str | None:
    """Return why (N, 4) x, y, w, h cannot be meant for images of (N, 2) sizes, if they cannot."""
    overflows = (boxes[:, :2] + boxes[:, 2:] > 1.1 * image_sizes).any(axis=1).mean()
    if len(boxes) >= 10 and overflows > 0.1 and (boxes[:, 2:] >= boxes[:, :2]).all():
        return "Its boxes look like x1, y1, x2, y2, but must be x, y, width, height."
    if (outside := (boxes[:, :2] >= image_sizes).any(axis=1).mean()) > 0.1:
        return f"{outside:.0%} of its boxes lie outside their image. Are they of resized images?"
    return None
