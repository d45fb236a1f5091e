"""Read COCO JSON, including the variants that labelling tools write."""

import difflib
import json
import math
from collections import Counter
from pathlib import Path
from typing import Any

from ..labels import Box, LabelError, LabelledImage, Labels, checked_box, enclosing_box
from .reading import read_bytes

_SECTIONS = ("categories", "images", "annotations")
_KNOWN_KEYS = (*_SECTIONS, "id", "image_id", "category_id", "area", "licenses", "segmentation")
_FLAGS = {0: False, 1: True, "0": False, "1": True, "false": False, "true": True, None: False}


def keys_in(file: Path) -> set[str]:
    """Return which of COCO's three sections and ``bbox`` occur in a file, without parsing it."""
    data = read_bytes(file)
    text = data.decode(json.detect_encoding(data), "replace")
    return {key for key in (*_SECTIONS, "bbox") if f'"{key}"' in text}


def read(file: Path, needs_categories: bool = True) -> Labels:
    """Return the labels in a COCO file. Raise ``LabelError`` for a broken record.

    The file may lack ``annotations``. It may lack ``categories`` if ``needs_categories`` is false.
    """
    data = read_bytes(file)
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise LabelError(file, "", f"it is not JSON in UTF-8 ({error}).") from None
    if isinstance(content, dict) and "shapes" in content:
        raise LabelError(file, "", "it is in labelme's own format. Export COCO or VOC from it.")

    labels = Labels(file, [], {})
    images: dict[str, LabelledImage] = {}
    names: dict[str, str] = {}
    box_counts: Counter[str] = Counter()
    del data
    for section in _SECTIONS:
        records = content.get(section) if isinstance(content, dict) else None
        hint = _near_miss(section, content)
        is_optional = section == "annotations" or (section == "categories" and not needs_categories)
        if is_optional and isinstance(content, dict) and section not in content and not hint:
            continue
        if not isinstance(records, list):
            cause = hint or ", so it is not COCO labels."
            raise LabelError(file, "", f"it has no list of {section}{cause}")
        for index, record in enumerate(records):
            where = f"{section}[{index}]"
            try:
                if section == "annotations":
                    box_counts[_add_box(record, images, names, labels, where)] += 1
                elif (key := id_key(record["id"])) in (
                    names if section == "categories" else images
                ):
                    raise ValueError(f"its id {record['id']!r} is repeated.")
                elif section == "categories":
                    names[key] = _name(record)
                else:
                    images[key] = _image(record)
            except LabelError:
                raise
            except KeyError as error:
                hint = _near_miss(error.args[0], record) or "."
                raise LabelError(file, where, f"it lacks {error}{hint}") from None
            except (AttributeError, TypeError, ValueError, OverflowError) as error:
                raise LabelError(file, where, str(error)) from None

    # If categories share a name, as in Roboflow's exports, take the id with the most boxes.
    labels.category_ids = dict.fromkeys(names.values())
    for record in sorted(
        content.get("categories", ()), key=lambda record: box_counts[id_key(record["id"])]
    ):
        labels.category_ids[_name(record)] = record["id"]
    labels.images, labels.names_by_id = list(images.values()), names
    return labels


def _near_miss(key: str, record: Any) -> str:
    """Return the end of an error message that suggests a misspelling of ``key``, or ""."""
    if not isinstance(record, dict) or key in record:
        return ""
    others = {other.lower(): other for other in record if other not in _KNOWN_KEYS}
    close = difflib.get_close_matches(key, others, n=1)
    return f", but has {others[close[0]]!r}. Rename that to {key!r}." if close else ""


def id_key(value: Any) -> str:
    """Return an id as text, in which 7, 7.0 and "7" are the same."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _name(category: dict) -> str:
    return "" if category["name"] is None else str(category["name"])


def _image(record: dict) -> LabelledImage:
    given = [record.get(key) or 0 for key in ("width", "height")]
    try:
        width, height = (int(float(value)) for value in given)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"its width and height, {given}, are not numbers.") from None
    size = (width, height) if width > 0 and height > 0 else None
    return LabelledImage(record["id"], record["file_name"].replace("\\", "/"), size)


def _add_box(
    record: dict,
    images: dict[str, LabelledImage],
    names: dict[str, str],
    labels: Labels,
    where: str,
) -> str:
    """Append an annotation's box to its image, and return the ``id_key`` of its category."""
    image, category = images.get(id_key(record["image_id"])), id_key(record["category_id"])
    if image is None or category not in names:
        key = "image_id" if image is None else "category_id"
        raise ValueError(f"nothing defines its {key}, {record[key]!r}.")
    if not names[category].strip():
        raise ValueError(f"its category, {category}, has no name.")
    crowd = False
    for key in ("iscrowd", "ignore"):
        value = record.get(key)
        if (flag := _FLAGS.get(value.lower() if isinstance(value, str) else value)) is None:
            raise ValueError(f"its {key} is {value!r}, not 0 or 1.")
        crowd |= flag
    x, y, width, height = checked_box(record["bbox"], labels.source, where)
    area = float(record.get("area") or 0)
    if not area > 0:
        labels.notes["areas that were missing or zero, taken from the box"] += 1
    box = Box(x, y, width, height, names[category], crowd, area if 0 < area < math.inf else None)
    if isinstance(attributes := record.get("attributes"), dict) and attributes.get("rotation"):
        box = enclosing_box(box, attributes["rotation"], labels.source, where)
        labels.notes["boxes with a rotation, read as the upright box around them"] += 1
    image.boxes.append(box)
    return category
