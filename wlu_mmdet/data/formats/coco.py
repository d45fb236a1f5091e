"""COCO JSON, as tools really write it."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from ..labels import Box, LabelError, LabelledImage, Labels, checked_box

_FLAGS = {0: False, 1: True, "0": False, "1": True, "false": False, "true": True, None: False}


def read(file: Path) -> Labels:
    try:
        content = json.loads(file.read_bytes())
    except ValueError as error:
        raise LabelError(file, "", f"it is not JSON in UTF-8 ({error}).") from None
    if isinstance(content, dict) and "shapes" in content:
        raise LabelError(file, "", "it is in labelme's own format. Export COCO or VOC from it.")

    labels = Labels(file, [], {})
    images: dict[str, LabelledImage] = {}
    names: dict[str, str] = {}
    used: Counter[str] = Counter()
    for section in ("categories", "images", "annotations"):
        default: list | None = [] if section == "annotations" else None
        records = content.get(section, default) if isinstance(content, dict) else None
        if not isinstance(records, list):
            raise LabelError(file, "", f"it has no list of {section}, so it is not COCO labels.")
        for index, record in enumerate(records):
            where = f"{section}[{index}]"
            try:
                if section == "annotations":
                    used[_add_box(record, images, names, labels, where)] += 1
                elif (key := _key(record["id"])) in (names if section == "categories" else images):
                    raise ValueError(f"its id {record['id']!r} is repeated.")
                elif section == "categories":
                    names[key] = str(record["name"])
                else:
                    images[key] = _image(record)
            except LabelError:
                raise
            except KeyError as error:
                raise LabelError(file, where, f"it lacks {error}.") from None
            except (AttributeError, TypeError, ValueError, OverflowError) as error:
                raise LabelError(file, where, str(error)) from None

    # Of categories with one name, such as Roboflow's unused first one, the most used gives the id.
    labels.category_ids = dict.fromkeys(names.values())
    for record in sorted(content["categories"], key=lambda record: used[_key(record["id"])]):
        labels.category_ids[str(record["name"])] = record["id"]
    labels.images = list(images.values())
    return labels


def _key(value: Any) -> str:
    """Make 7, 7.0 and "7" one id."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _image(record: dict) -> LabelledImage:
    width, height = (int(float(record.get(key) or 0)) for key in ("width", "height"))
    size = (width, height) if width > 0 and height > 0 else None
    return LabelledImage(record["id"], record["file_name"].replace("\\", "/"), size)


def _add_box(
    record: dict,
    images: dict[str, LabelledImage],
    names: dict[str, str],
    labels: Labels,
    where: str,
) -> str:
    """Give an annotation's box to its image, and return the key of its category."""
    image, category = images.get(_key(record["image_id"])), _key(record["category_id"])
    if image is None or category not in names:
        key = "image_id" if image is None else "category_id"
        raise ValueError(f"nothing defines its {key}, {record[key]!r}.")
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
    image.boxes.append(Box(x, y, width, height, names[category], crowd, area if area > 0 else None))
    return category


def find_images(labels: Labels) -> Path:
    """Look for the image folder where COCO, CVAT, Roboflow and labelme put it."""
    here, split = labels.source.parent, labels.source.stem.removeprefix("instances_")
    places = (split, f"images/{split}", "", "images", "JPEGImages")
    folders = [base / place for base in (here, here.parent) for place in places]

    def found(folder: Path) -> int:
        return sum((folder / image.name).is_file() for image in labels.images[:50])

    if labels.images and not found(best := max(folders, key=found)):
        raise LabelError(
            labels.source,
            labels.images[0].name,
            "no folder near the labels holds it. Give --images.",
        )
    return best if labels.images else here
