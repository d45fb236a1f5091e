"""Pascal VOC: one XML file for each image."""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path
from xml.etree import ElementTree

from ..labels import Box, LabelError, checked_box, enclosing_box
from .reading import read_bytes

_DECLARED_ENCODING = re.compile(rb"""<\?xml[^>]*encoding\s*=\s*["']([\w.-]+)""")


def read(file: Path, origin: int) -> tuple[tuple[int, int] | None, list[Box]]:
    """Return the image's (width, height), or None if the file lacks it, and the image's boxes.

    ``origin``, 0 or 1, is subtracted from all coordinates.
    """
    root = _parse(file)
    items = enumerate(root.findall("object"), 1)
    return _size(root, file), [_box(item, origin, file, f"object {i}") for i, item in items]


def image_name(file: Path) -> str:
    """Return the text of ``<filename>``, or "" if there is none."""
    return _parse(file).findtext("filename", "").strip()


def find_origin(files: Iterable[Path]) -> tuple[int, str]:
    """Return whether the files' coordinates start at 0 or 1, and the reason as text."""
    total = fractions = 0
    for file in files:
        with contextlib.suppress(ValueError, OSError):  # `read` reports a broken file later
            for item in _parse(file).findall("object"):
                texts = _corners(item)
                if min(map(float, texts)) < 1:
                    return 0, f"{file} has a corner below 1"
                total += 1
                fractions += any("." in text for text in texts)
    if fractions > total / 2:
        return 0, "they have decimal points, as CVAT and labelme write them"
    return 1, "none is 0"


def _parse(file: Path) -> ElementTree.Element:
    data = read_bytes(file).lstrip()
    try:
        # The XML parser cannot decode multi-byte encodings such as GBK.
        declared = _DECLARED_ENCODING.match(data)
        root = ElementTree.fromstring(data.decode(declared[1].decode()) if declared else data)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise LabelError(file, "", f"it cannot be read as XML ({error}).") from None
    if root.tag != "annotation":
        raise LabelError(file, "", f"it is not Pascal VOC: its root is <{root.tag}>.")
    return root


def _size(root: ElementTree.Element, file: Path) -> tuple[int, int] | None:
    try:
        width, height = (
            int(float(root.findtext(f"size/{key}") or 0)) for key in ("width", "height")
        )
    except (ValueError, OverflowError):
        raise LabelError(file, "<size>", "its width and height are not numbers.") from None
    return (width, height) if width > 0 and height > 0 else None


def _corners(item: ElementTree.Element) -> list[str]:
    box = item.find("bndbox")
    keys = ("xmin", "ymin", "xmax", "ymax")
    return ["" if box is None else box.findtext(key, "").strip() for key in keys]


def _box(item: ElementTree.Element, origin: int, file: Path, record: str) -> Box:
    try:
        x1, y1, x2, y2 = (float(text) - origin for text in _corners(item))
    except ValueError:
        cause = f"its <bndbox> has {_corners(item)}, not four numbers."
        raise LabelError(file, record, cause) from None
    if not (name := item.findtext("name", "").strip()):
        raise LabelError(file, record, "it has no <name>.")
    x, y, width, height = checked_box([x1, y1, x2 - x1, y2 - y1], file, record)
    difficult = item.findtext("difficult", "").strip().lower() in ("1", "true")
    attributes = {tag.findtext("name"): tag.findtext("value") for tag in item.iter("attribute")}
    box = Box(x, y, width, height, name, difficult)
    return enclosing_box(box, attributes.get("rotation"), file, record)
