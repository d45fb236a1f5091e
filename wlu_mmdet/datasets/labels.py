"""The in-memory form of labels, and the checks that all file formats share."""

import difflib
import math
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple


class LabelError(ValueError):
    """Labels that are broken or ambiguous. The message names the file, the record and the cause."""

    def __init__(self, file: str | Path, record: str, cause: str) -> None:
        super().__init__(file, record, cause)

    def __str__(self) -> str:
        file, record, cause = self.args
        return f"{file}, {record}: {cause}" if record else f"{file}: {cause}"


class Box(NamedTuple):
    """A ground-truth box as left, top, width and height, the form that COCO's evaluation reads."""

    x: float
    y: float
    width: float
    height: float
    name: str
    crowd: bool = False  # also true for VOC's `difficult` and COCO's `ignore`
    area: float | None = None  # the area of the mask, if the file gives one


@dataclass(slots=True)
class LabelledImage:
    """An image and its ground-truth boxes."""

    id: Any  # as written in the label file
    name: str  # the path relative to the image folder
    size: tuple[int, int] | None  # width and height; None until the image is opened
    boxes: list[Box] = field(default_factory=list)
    turned: int = 1  # the EXIF orientation that was applied to the boxes


@dataclass
class Labels:
    """The labelled images of one split, read from ``source``."""

    source: Path
    images: list[LabelledImage]
    category_ids: dict[str, Any]  # class name -> id in the file, in the file's order
    folder: Path | None = None  # the image folder, if known
    relative: bool = False  # whether the boxes are still normalised to [0, 1]
    notes: Counter[str] = field(default_factory=Counter)  # counts of what was fixed or dropped
    names_by_id: dict[str, str] = field(default_factory=dict)  # COCO category id -> name
    remarks: list[str] = field(default_factory=list)  # warnings about the dataset's files

    def class_counts(self) -> Counter[str]:
        """Return the number of boxes of each class."""
        return Counter(box.name for image in self.images for box in image.boxes)


def are_many(broken: int, total: int) -> bool:
    """Return whether so many broken records suggest a fault of the whole file.

    That is over a twentieth of them. A small file may have three, if that is at most a quarter.
    """
    return broken > max(total / 20, min(3, total / 4))


def left_out(what: str, names: Sequence[str]) -> Counter[str]:
    """Return the note on some records that were left out, with the first few of their names."""
    listed = ", ".join(list(dict.fromkeys(names))[:5]) + ", ..." * (len(set(names)) > 5)
    return +Counter({f"{what}, left out ({listed})": len(names)})


def checked_box(values: Sequence[Any], file: str | Path, record: str) -> list[float]:
    """Return x, y, width and height as numbers, or raise ``LabelError``."""
    try:
        x, y, width, height = numbers = [float(value) for value in values]
        if isinstance(values, str) or not math.isfinite(x + y + width + height):
            raise ValueError
    except (TypeError, ValueError, OverflowError):
        raise LabelError(file, record, f"the box {values!r} is not four numbers.") from None
    return numbers


def enclosing_box(box: Box, rotation: Any, file: str | Path, record: str) -> Box:
    """Return the axis-aligned box around ``box`` after a rotation about its centre.

    ``rotation`` is CVAT's attribute, in degrees. ``file`` and ``record`` are for error messages.

    >>> enclosing_box(Box(0, 10, 40, 20, "cat"), 90, "", "")[:4]
    (10.0, 0.0, 20.0, 40.0)
    """
    try:
        angle = math.radians(float(rotation or 0))
        if math.isnan(angle):
            raise ValueError
        cos, sin = (round(abs(part(angle)), 12) for part in (math.cos, math.sin))
    except (TypeError, ValueError, OverflowError):
        raise LabelError(file, record, f"its rotation, {rotation!r}, is not a number.") from None
    if not sin:
        return box
    width, height = box.width * cos + box.height * sin, box.width * sin + box.height * cos
    x, y = box.x + (box.width - width) / 2, box.y + (box.height - height) / 2
    return box._replace(x=x, y=y, width=width, height=height)


def drop_stray_boxes(labels: Labels) -> None:
    """Remove duplicate boxes, and boxes that are empty, inverted or outside their image, in place.

    Raises:
        LabelError: If the boxes look normalised or like x1, y1, x2, y2, or if many of them are
            inverted or outside their image.
    """
    total = normalised = overflowing = 0
    outside: list[str] = []
    inverted: list[str] = []
    may_be_corners = True
    for image in labels.images:
        if image.size is None:
            continue
        (right, bottom), kept = image.size, []
        for box in image.boxes:
            x, y, width, height = box[:4]
            total += 1
            normalised += x + width <= 1.5 and y + height <= 1.5
            overflowing += x + width > 1.1 * right or y + height > 1.1 * bottom
            may_be_corners &= width >= x and height >= y
            if width < 0 or height < 0:
                inverted.append(image.name)
            elif not (width and height):
                labels.notes["boxes of zero size, left out"] += 1
            elif x >= right or y >= bottom or x + width <= 0 or y + height <= 0:
                outside.append(image.name)
            else:
                kept.append(box)
        image.boxes = list(dict.fromkeys(kept))
        if repeats := len(kept) - len(image.boxes):
            labels.notes["repeated boxes, left out"] += repeats

    if are_many(len(inverted), total):
        cause = f"a box has a negative size, as {len(inverted)} of {total} have."
        raise LabelError(labels.source, inverted[0], cause)
    labels.notes += left_out("boxes of negative size", inverted)
    if normalised > total / 2:
        raise LabelError(labels.source, "", "its boxes are normalised to 0..1, but must be pixels.")
    if may_be_corners and total >= 10 and overflowing > total / 10:
        cause = "its boxes look like x1, y1, x2, y2, but must be x, y, width, height."
        raise LabelError(labels.source, "", cause)
    if are_many(len(outside), total):
        cause = f"a box lies outside the image, as {len(outside)} of {total} do. Was it resized?"
        raise LabelError(labels.source, outside[0], cause)
    labels.notes += Counter({"boxes outside their image, left out": len(outside)})


def name_key(name: str) -> str:
    """Return a class name in normal form: NFC, case-folded, and without surrounding spaces."""
    return unicodedata.normalize("NFC", name).strip().casefold()


@dataclass
class ClassMap:
    """The mapping from the class names of a label file to the class indices of a config."""

    places: dict[str, int]  # class name -> index in the config's classes
    ignored: set[str]  # the classes whose boxes are ignore regions
    count: int  # the number of classes in the config

    def undefined(self) -> tuple[int, ...]:
        """Return the indices of the config's classes that the file does not define."""
        return tuple(sorted(set(range(self.count)) - set(self.places.values())))

    def boxes(self, image: LabelledImage) -> Iterator[tuple[Box, int]]:
        """Yield (box, class index). A box of an ignored class is a crowd box of every class."""
        for box in image.boxes:
            if box.name in self.places:
                yield box, self.places[box.name]
            elif box.name in self.ignored:
                yield from ((box._replace(crowd=True), label) for label in range(self.count))


def instances_of(image: LabelledImage, class_map: ClassMap, min_size: float = 0) -> list[dict]:
    """Return an image's boxes as MMDetection's instances, without unknown classes.

    Boxes whose width or height is below ``min_size`` pixels are dropped.
    """
    return [
        dict(
            bbox=[x, y, x + width, y + height],
            bbox_label=label,
            ignore_flag=int(crowd),
            area=area or width * height,
        )
        for (x, y, width, height, _, crowd, area), label in class_map.boxes(image)
        if min(width, height) >= min_size
    ]


def match_classes(
    labels: Labels,
    classes: Sequence[str],
    ignore: Sequence[str] = (),
    omit: Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
) -> ClassMap:
    """Match the class names of a label file to the classes of a config.

    Args:
        labels: The file's labels. Classes that are only on one side are added to its ``notes``.
        classes: The config's class names.
        ignore: Classes whose boxes become ignore regions.
        omit: Classes whose boxes are dropped without a warning.
        rename: For names in the file, the config's class that they mean.

    Returns:
        The mapping. It lacks the file's classes that are not in ``classes``.

    Raises:
        LabelError: If a name is ambiguous or looks misspelt, or if no class with boxes matches.
    """
    if len(set(classes)) < len(classes):
        raise ValueError(f"The config lists a class twice: {classes}.")
    if isinstance(ignore, str) or isinstance(omit, str):
        raise ValueError("ignore_classes and omit_classes must be lists of names.")
    ignored, excluded = set(map(name_key, ignore)), set(map(name_key, [*ignore, *omit]))
    if both := [name for name in classes if name_key(name) in excluded]:
        raise ValueError(f"The class {both[0]!r} cannot be both trained on and left out.")
    counts = {n: count for n, count in labels.class_counts().items() if name_key(n) not in excluded}
    places = {}
    meanings = {name_key(name): meant for name, meant in (rename or {}).items()}
    for name in labels.category_ids:
        meant = meanings.get(name_key(name), name)
        found = [c for c in classes if name_key(c) == name_key(meant)]
        found = [meant] if meant in classes else found
        if len(found) > 1:
            raise LabelError(labels.source, f"class {name!r}", f"it could be any of {found}.")
        if found:
            places[name] = classes.index(found[0])

    unmatched = [name for place, name in enumerate(classes) if place not in places.values()]
    for name in sorted(counts.keys() - places.keys()):
        if close := difflib.get_close_matches(name, unmatched, n=1, cutoff=0.8):
            cause = f"the config lacks it, but has {close[0]!r}. Use the same spelling in both,"
            cause += " or name it in the dataset's rename_classes or omit_classes."
            raise LabelError(labels.source, f"class {name!r}", cause)
        labels.notes[f"boxes of {name!r}, which the config lacks, left out"] = counts[name]
    if counts and not counts.keys() & places.keys():
        cause = f"none of its classes, {sorted(counts)}, is in the config's metainfo.classes."
        raise LabelError(labels.source, "", cause)
    labels.notes += Counter({"classes of the config that the file lacks": len(unmatched)})
    return ClassMap(
        places, {n for n in labels.category_ids if name_key(n) in ignored}, len(classes)
    )


def require_same_order(trained: Sequence[str] | None, configured: Sequence[str] | None) -> None:
    """Raise ``ValueError`` if the config has a class of the checkpoint at another index."""
    if not trained or not configured or len(trained) != len(configured):
        return
    known = set(map(name_key, trained))
    for trained_name, name in zip(trained, configured, strict=True):
        if name_key(name) in known and name_key(name) != name_key(trained_name):
            raise ValueError(
                f"The config has {name!r} where the checkpoint has {trained_name!r}. "
                f"Set metainfo.classes to the checkpoint's order: {tuple(trained)}."
            )
