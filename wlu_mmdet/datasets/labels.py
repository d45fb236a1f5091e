"""Labels in one form, whatever file they came from, and the checks that all formats share."""

import difflib
import math
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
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
    """An object, as left, top, width and height, which COCO's evaluation reads unrounded."""

    x: float
    y: float
    width: float
    height: float
    name: str
    crowd: bool = False  # or difficult, or marked to be ignored
    area: float | None = None  # of its mask, where the file gives one


@dataclass(slots=True)
class LabelledImage:
    id: Any  # as the file writes it
    name: str  # its path below the image folder
    size: tuple[int, int] | None  # width and height; None until the image is opened
    boxes: list[Box] = field(default_factory=list)
    turned: int = 1  # the EXIF orientation by which we turned the boxes


@dataclass
class Labels:
    source: Path
    images: list[LabelledImage]
    category_ids: dict[str, Any]  # each class name, in the file's order, with the file's own id
    folder: Path | None = None  # of the images, if the format says
    relative: bool = False  # boxes are still shares of the image's size
    notes: Counter[str] = field(default_factory=Counter)  # what was mended or left out
    names_by_id: dict[str, str] = field(default_factory=dict)  # of a COCO file's categories
    remarks: list[str] = field(default_factory=list)  # on the dataset's files, as sentences

    def class_counts(self) -> Counter[str]:
        return Counter(box.name for image in self.images for box in image.boxes)


def checked_box(values: Sequence[Any], file: str | Path, record: str) -> list[float]:
    """Return x, y, width and height as numbers, or raise ``LabelError``."""
    try:
        x, y, width, height = numbers = [float(value) for value in values]
        if isinstance(values, str) or not math.isfinite(x + y + width + height):
            raise ValueError
    except (TypeError, ValueError, OverflowError):
        raise LabelError(file, record, f"the box {values!r} is not four numbers.") from None
    if width < 0 or height < 0:
        raise LabelError(file, record, f"the box has a negative size, {width:g} x {height:g}.")
    return numbers


def upright(box: Box, rotation: Any, file: str | Path, record: str) -> Box:
    """Return the box around one that is turned about its centre by CVAT's ``rotation``, in degrees.

    >>> upright(Box(0, 10, 40, 20, "cat"), 90, "", "")[:4]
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
    """Leave out repeats, and boxes with nothing inside the image. Refuse other box formats."""
    total = within_unit = overflowing = 0
    outside: list[str] = []
    may_be_corners = True
    for image in labels.images:
        if image.size is None:
            continue
        (right, bottom), kept = image.size, []
        for box in image.boxes:
            x, y, width, height = box[:4]
            total += 1
            within_unit += x + width <= 1.5 and y + height <= 1.5
            overflowing += x + width > 1.1 * right or y + height > 1.1 * bottom
            may_be_corners &= width >= x and height >= y
            if not (width and height):
                labels.notes["boxes of zero size, left out"] += 1
            elif x >= right or y >= bottom or x + width <= 0 or y + height <= 0:
                outside.append(image.name)
            else:
                kept.append(box)
        image.boxes = list(dict.fromkeys(kept))
        if repeats := len(kept) - len(image.boxes):
            labels.notes["repeated boxes, left out"] += repeats

    if within_unit > total / 2:
        raise LabelError(labels.source, "", "its boxes are normalised to 0..1, but must be pixels.")
    if may_be_corners and total >= 10 and overflowing > total / 10:
        cause = "its boxes look like x1, y1, x2, y2, but must be x, y, width, height."
        raise LabelError(labels.source, "", cause)
    if len(outside) > total / 20:
        cause = f"a box lies outside the image, as {len(outside)} of {total} do. Was it resized?"
        raise LabelError(labels.source, outside[0], cause)
    labels.notes += Counter({"boxes outside their image, left out": len(outside)})


def name_key(name: str) -> str:
    """What two spellings of one class have in common."""
    return unicodedata.normalize("NFC", name).strip().casefold()


@dataclass
class ClassMap:
    """What the class names of a file mean to a config."""

    places: dict[str, int]  # in the config's classes
    ignored: set[str]
    count: int  # of the config's classes

    def boxes(self, image: LabelledImage) -> Iterator[tuple[Box, int]]:
        """Yield boxes with their labels. One that is ignored comes as a crowd of every class."""
        for box in image.boxes:
            if box.name in self.places:
                yield box, self.places[box.name]
            elif box.name in self.ignored:
                yield from ((box._replace(crowd=True), label) for label in range(self.count))


def instances_of(image: LabelledImage, class_map: ClassMap, min_size: float = 0) -> list[dict]:
    """Give an image's boxes of known classes in MMDetection's form."""
    return [
        dict(
            bbox=[x, y, x + width, y + height],
            bbox_label=label,
            ignore_flag=int(crowd),
            area=area or width * height,
        )
        for (x, y, width, height, _, crowd, area), label in class_map.boxes(image)
        if width >= min_size <= height
    ]


def match_classes(
    labels: Labels, classes: Sequence[str], ignore: Sequence[str] = (), omit: Sequence[str] = ()
) -> ClassMap:
    """Map the file's class names to their places in ``classes``. Others are left out.

    Args:
        ignore: Classes whose boxes count neither way.
        omit: Classes that are left out on purpose, so that no warning or error names them.
    """
    if len(set(classes)) < len(classes):
        raise ValueError(f"The config lists a class twice: {classes}.")
    if isinstance(ignore, str) or isinstance(omit, str):
        raise ValueError("ignore_classes and omit_classes must be lists of names.")
    ignored, unwanted = set(map(name_key, ignore)), set(map(name_key, [*ignore, *omit]))
    if both := [name for name in classes if name_key(name) in unwanted]:
        raise ValueError(f"The class {both[0]!r} cannot be both learnt and left out.")
    counts = {n: count for n, count in labels.class_counts().items() if name_key(n) not in unwanted}
    places = {}
    for name in labels.category_ids:
        alike = [name] if name in classes else [c for c in classes if name_key(c) == name_key(name)]
        if len(alike) > 1:
            raise LabelError(labels.source, f"class {name!r}", f"it could be any of {alike}.")
        if alike:
            places[name] = classes.index(alike[0])

    lacking = [name for place, name in enumerate(classes) if place not in places.values()]
    for name in sorted(counts.keys() - places.keys()):
        if close := difflib.get_close_matches(name, lacking, n=1, cutoff=0.8):
            cause = f"the config lacks it, but has {close[0]!r}. Spell the two alike."
            raise LabelError(labels.source, f"class {name!r}", cause)
        labels.notes[f"boxes of {name!r}, which the config lacks, left out"] = counts[name]
    if counts and not counts.keys() & places.keys():
        cause = f"none of its classes, {sorted(counts)}, is in the config's metainfo.classes."
        raise LabelError(labels.source, "", cause)
    labels.notes += Counter({"classes of the config that the file lacks": len(lacking)})
    return ClassMap(
        places, {n for n in labels.category_ids if name_key(n) in ignored}, len(classes)
    )


def require_same_order(trained: Sequence[str] | None, configured: Sequence[str] | None) -> None:
    """Raise ``ValueError`` if a model would call a class by the name of another."""
    if not trained or not configured or len(trained) != len(configured):
        return
    known = set(map(name_key, trained))
    for own, name in zip(trained, configured, strict=True):
        if name_key(name) in known and name_key(name) != name_key(own):
            raise ValueError(
                f"The config has {name!r} where the checkpoint has {own!r}. "
                f"Set metainfo.classes to the checkpoint's order: {tuple(trained)}."
            )
