"""Pascal VOC: a folder of XML files, or a list in ``ImageSets/Main`` that names some of them."""

from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

from ..images import IMAGE_SUFFIXES
from ..labels import Box, LabelError, LabelledImage, Labels, checked_box
from .reading import files_in, read_lines


def recognises(source: Path) -> bool:
    return bool(files_in(source, {".xml"})) if source.is_dir() else "ImageSets" in source.parts[-3:]


def read(source: Path, folder: Path | None) -> Labels:
    if source.is_dir():
        base = source / "Annotations" if (source / "Annotations").is_dir() else source
        files = files_in(base, {".xml"})
    else:
        base = source.parents[2 if source.parent.name == "Main" else 1] / "Annotations"
        files = [base / f"{name}.xml" for name in dict.fromkeys(filter(None, read_lines(source)))]
    if folder is None:
        places = (base, base.parent / "JPEGImages", base.parent / "images")
        folder = next((place for place in places if files_in(place, IMAGE_SUFFIXES)), base)
    by_stem = defaultdict(list)
    for image in files_in(folder, IMAGE_SUFFIXES):
        by_stem[image.relative_to(folder).with_suffix("")].append(image.relative_to(folder))

    labels = Labels(source, [], {}, folder)
    for number, file in enumerate(files, 1):
        try:
            root = ElementTree.parse(file).getroot()
        except (OSError, ElementTree.ParseError, ValueError, LookupError) as error:
            raise LabelError(file, "", f"it cannot be read as XML ({error}).") from None
        if root.tag != "annotation":
            raise LabelError(file, "", f"it is not Pascal VOC: its root is <{root.tag}>.")
        # Files get renamed while <filename> stays, so the XML file's own name comes first.
        written = Path(root.findtext("filename", "").strip().replace("\\", "/"))
        options = by_stem.get(file.relative_to(base).with_suffix(""), [])
        options = [path for path in options if path.name == written.name] or options or [written]
        if len(options) > 1 or not options[0].name:
            raise LabelError(file, "", f"it needs one image of its name in {folder}.")
        boxes = [
            _box(item, file, f"object {i}") for i, item in enumerate(root.findall("object"), 1)
        ]
        labels.images.append(LabelledImage(number, options[0].as_posix(), _size(root, file), boxes))
    labels.category_ids = {name: i for i, name in enumerate(sorted(labels.class_counts()), 1)}
    return labels


def _size(root: ElementTree.Element, file: Path) -> tuple[int, int] | None:
    try:
        width, height = (
            int(float(root.findtext(f"size/{key}") or 0)) for key in ("width", "height")
        )
    except (ValueError, OverflowError):
        raise LabelError(file, "<size>", "its width and height are not numbers.") from None
    return (width, height) if width > 0 and height > 0 else None


def _box(item: ElementTree.Element, file: Path, record: str) -> Box:
    name = item.findtext("name", "").strip()
    texts = [item.findtext(f"bndbox/{key}", "").strip() for key in ("xmin", "ymin", "xmax", "ymax")]
    try:
        corners = [float(text) for text in texts]
    except ValueError:
        raise LabelError(file, record, f"its <bndbox> has {texts}, not four numbers.") from None
    if not name:
        raise LabelError(file, record, "it has no <name>.")
    # VOC counts whole pixels from 1. CVAT and labelme write fractions, and count from 0.
    if not any("." in text for text in texts):
        corners = [value - 1 if value >= 1 else value for value in corners]
    x1, y1, x2, y2 = corners
    x, y, width, height = checked_box([x1, y1, x2 - x1, y2 - y1], file, record)
    difficult = item.findtext("difficult", "").strip().lower() in ("1", "true")
    return Box(x, y, width, height, name, difficult)
