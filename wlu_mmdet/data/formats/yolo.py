"""YOLO text labels, with the class names of a ``data.yaml``."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from ..images import IMAGE_SUFFIXES
from ..labels import Box, LabelError, LabelledImage, Labels, checked_box
from .reading import files_in, read_lines

_NAME_LISTS = ("classes.txt", "obj.names")


def read_settings(file: Path) -> dict[str, Any]:
    """Read a YAML file with every value as text, so that a class named ``no`` stays one."""
    try:
        settings = yaml.load(file.read_bytes(), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise LabelError(file, "", f"it is not YAML ({' '.join(str(error).split())}).") from None
    return settings if isinstance(settings, dict) else {}


def read_split(file: Path, split: str) -> Labels:
    """Read the images that a ``data.yaml`` lists under ``split``."""
    return _read(file, _entries(file, split), file)


def has_split(file: Path, split: str) -> bool:
    try:
        return bool(_entries(file, split))
    except LabelError:
        return False


def _entries(file: Path, split: str) -> list[Path]:
    settings = read_settings(file)
    if not (entries := settings.get(split)):
        raise LabelError(file, "", f"it has no `{split}`.")
    roots = [file.parent / str(settings.get("path", "")), file.parent]
    entries = entries if isinstance(entries, list) else [entries]
    return [_locate(str(entry), roots, file) for entry in entries]


def read(source: Path, folder: Path | None) -> Labels:
    """Read a folder of labels or of images, or a list of images. The names are found above it."""
    source = source.absolute()
    if source.is_file():
        return _read(source, [source], _find_names(source.parent))
    images = source / "images" if (source / "images").is_dir() else source
    if files_in(images, IMAGE_SUFFIXES):
        texts = _label_folder(images)
    else:
        texts, images = source, _swapped(source, "labels", "images")
    return _read(source, [folder or images], _find_names(source), texts)


def _read(source: Path, entries: list[Path], names_file: Path, texts: Path | None = None) -> Labels:
    settings = {} if names_file.name in _NAME_LISTS else read_settings(names_file)
    names = _names(names_file, settings)
    pairs = dict(pair for entry in entries for pair in _pairs(entry, texts))
    if not any(text.is_file() for text in pairs.values()):
        raise LabelError(source, "", "no images with label files were found.")
    places = {image.parent for image in pairs} | {entry for entry in entries if entry.is_dir()}
    folder = Path(os.path.commonpath(list(places)))
    labels = Labels(source, [], {name: i for i, name in names.items()}, folder, relative=True)
    owners: dict[Path, Path] = {}
    for number, (image, text) in enumerate(pairs.items(), 1):
        boxes = []
        if not text.is_file():
            labels.notes["images without a label file, taken to be empty"] += 1
        elif owners.setdefault(text, image) != image:
            raise LabelError(text, "", f"it could belong to {owners[text].name} or {image.name}.")
        else:
            rows = [(i, line.split()) for i, line in enumerate(read_lines(text), 1) if line]
            boxes = [_box(row, names, "kpt_shape" in settings, text, i) for i, row in rows]
        labels.images.append(
            LabelledImage(number, image.relative_to(folder).as_posix(), None, boxes)
        )
    return labels


def _pairs(entry: Path, texts: Path | None) -> Iterator[tuple[Path, Path]]:
    """Yield each image of a folder or list, with where its label file would be."""
    if entry.is_file():
        for line in filter(None, read_lines(entry)):
            image = _locate(line, [entry.parent], entry)
            yield image, _label_folder(image.parent) / f"{image.stem}.txt"
        return
    texts = texts or _label_folder(entry)
    pairs = {
        image: texts / image.relative_to(entry).with_suffix(".txt")
        for image in files_in(entry, IMAGE_SUFFIXES)
    }
    for text in sorted(set(files_in(texts, {".txt"})) - set(pairs.values())):
        if text.name not in _NAME_LISTS and not text.name.upper().startswith("README"):
            raise LabelError(text, "", f"its image is missing from {entry}.")
    yield from pairs.items()


def _label_folder(images: Path) -> Path:
    return swapped if (swapped := _swapped(images, "images", "labels")).is_dir() else images


def _swapped(path: Path, old: str, new: str) -> Path:
    """Replace the last folder named ``old``."""
    before, found, after = f"{path.as_posix()}/".rpartition(f"/{old}/")
    return Path(f"{before}/{new}/{after}") if found else path


def _locate(entry: str, roots: list[Path], source: Path) -> Path:
    """Roboflow starts its paths with a ``../`` too many, and CVAT with a ``data/``."""
    entry = entry.replace("\\", "/")
    for spelling in (entry.removeprefix("../"), entry, entry.removeprefix("data/")):
        for root in roots:
            if (root / spelling).exists():
                return Path(os.path.normpath((root / spelling).absolute()))
    raise LabelError(source, entry, "it does not exist.")


def _find_names(start: Path) -> Path:
    for folder in [start, *start.parents][:3]:
        for file in [*sorted(folder.glob("*.y*ml")), *(folder / name for name in _NAME_LISTS)]:
            if file.is_file() and (file.name in _NAME_LISTS or "names" in read_settings(file)):
                return file
    raise LabelError(start, "", "no COCO or VOC labels are here, nor a data.yaml for YOLO labels.")


def _names(file: Path, settings: dict[str, Any]) -> dict[int, str]:
    listed = read_lines(file) if file.name in _NAME_LISTS else settings.get("names")
    names = dict(enumerate(listed)) if isinstance(listed, list) else listed
    if not isinstance(names, dict) or not all(
        str(key).isdecimal() and isinstance(name, str) for key, name in names.items()
    ):
        raise LabelError(file, "names", "it must be a list of names, or map numbers to names.")
    if settings.get("nc", str(len(names))) != str(len(names)):
        raise LabelError(file, "nc", f"it is {settings['nc']}, but there are {len(names)} names.")
    return {int(key): name for key, name in names.items() if name}


def _box(row: list[str], names: dict[int, str], pose: bool, file: Path, line: int) -> Box:
    record = f"line {line}"
    try:
        label, *values = map(float, row[:5] if pose else row)
    except ValueError:
        raise LabelError(file, record, f"{' '.join(row)!r} is not all numbers.") from None
    if label not in names:
        raise LabelError(file, record, f"class {row[0]} has no name in the list of classes.")
    if len(values) < 4 or len(values) % 2:
        raise LabelError(
            file, record, f"it has {len(row)} numbers, not a class and a box or polygon."
        )
    if not all(-0.5 <= value <= 1.5 for value in values):
        raise LabelError(file, record, "its numbers must be shares of the image's size, in 0..1.")
    if len(values) == 4:
        values[:2] = values[0] - values[2] / 2, values[1] - values[3] / 2
    else:
        xs, ys = values[::2], values[1::2]
        values = [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
    x, y, width, height = checked_box(values, file, record)
    return Box(x, y, width, height, names[int(label)])
