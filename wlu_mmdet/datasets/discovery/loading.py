"""Parse the labels of one split."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..formats import coco, voc, yolo
from ..labels import LabelError, LabelledImage, Labels, drop_stray_boxes
from .layout import Layout, assign_splits, find_layout
from .listing import Listing, absolute, account_for
from .lists import lists_among, read_lists
from .manifests import ClassNames, is_name_list
from .pairing import place_images
from .words import split_of


def read_labels(
    source: Path,
    split: str | None = None,
    folder: Path | None = None,
    voc_origin: int | None = None,
) -> Labels:
    """Return the labels of one split. No image is opened.

    Args:
        source: A COCO file, a ``data.yaml``, or a VOC or YOLO folder or list of images.
        split: The split to read. By default all images, or ``train`` of a ``data.yaml``.
        folder: The image folder, if it is not near the labels.
        voc_origin: Whether VOC coordinates start at 0 or 1. By default, this is inferred from
            all XML files of the dataset.
    """
    source.stat()  # raises if it is missing
    if voc_origin not in (None, 0, 1):
        raise ValueError(f"voc_origin must be 0 or 1, not {voc_origin!r}.")
    source, folder = absolute(source), folder and absolute(folder)
    name = split_of([split]) if split else "train"
    if source.suffix.lower() == ".json" and not source.is_dir():
        labels = read_coco(source)
        if folder or split:
            place_images(labels, folder)
        splits = divide(labels, Listing(source, folder), []) if split else dict(train=labels)
        if name not in splits:
            raise LabelError(source, "", f"it has no `{split}` images.")
        return splits[name]

    layout = find_layout(source, Listing(source, folder), whole=not split)
    if name not in layout.splits:
        cause = " ".join([f"it has no labelled `{split or name}` images.", *layout.notes])
        raise LabelError(source, "", cause)
    remarks = []
    if layout.suffix == ".xml" and voc_origin is None:
        voc_origin, remark = decide_origin([layout])
        remarks.append(remark)
    labels = read_split(layout, name, voc_origin or 0)
    folders = {file.parent for file in files_of(layout, name)}
    used = {file for other in layout.splits for file in files_of(layout, other)}
    beside = [file for file in layout.listing.files if file.parent in folders and file not in used]
    unused = [f for f in beside if not is_name_list(f) and f not in layout.lists]
    labels.remarks = remarks + layout.notes
    if source.suffix.lower() != ".txt":  # an image list leaves out files on purpose
        labels.remarks += account_for(unused, layout.reasons)
    return labels


def read_coco(source: Path) -> Labels:
    """Return the labels in a COCO file, after :func:`drop_stray_boxes`."""
    labels = coco.read(source)
    drop_stray_boxes(labels)
    return labels


def divide(labels: Labels, listing: Listing, notes: list[str]) -> dict[str, Labels]:
    """Return the splits of one COCO file, from nearby image lists or the images' folder names.

    If those give fewer than two splits, all images are returned as ``train``.
    """
    listed, index = read_lists(lists_among(listing), listing, notes)
    images = {absolute((labels.folder or listing.root) / i.name): i for i in labels.images}
    named = {path: split_of(index.folders(path)) for path in images}
    splits = assign_splits(named, listed)
    if len(splits) < 2:
        return dict(train=labels)
    return {
        split: replace(labels, images=[images[path] for path in paths], notes=labels.notes.copy())
        for split, paths in splits.items()
    }


def files_of(layout: Layout, split: str) -> list[Path]:
    """Return the images and the label files of a split."""
    images = layout.splits[split]
    return images + [layout.pairs[image] for image in images if image in layout.pairs]


def decide_origin(layouts: Sequence[Layout]) -> tuple[int, str]:
    """Return whether VOC coordinates start at 0 or 1 in all splits, and a message that says why."""
    files = dict.fromkeys(file for layout in layouts for file in layout.listing.with_suffix(".xml"))
    origin, reason = voc.find_origin(files)
    return origin, f"VOC corners count from {origin}, since {reason}. Set `voc_origin` to override."


def read_split(layout: Layout, split: str, voc_origin: int) -> Labels:
    """Parse the VOC or YOLO files of a split, and return the labels."""
    paths = layout.splits[split]
    folder = _image_folder(paths, layout.listing.folder or layout.listing.root)
    images = [
        LabelledImage(number, "/".join(path.parts[len(folder.parts) :]), None)
        for number, path in enumerate(paths, 1)
    ]
    labels = Labels(layout.source, images, {}, folder)
    files = [layout.pairs.get(path) for path in paths]
    if layout.suffix == ".xml":
        for image, file in zip(images, filter(None, files), strict=True):
            image.size, image.boxes = voc.read(file, voc_origin)
        labels.category_ids = {name: i for i, name in enumerate(sorted(labels.class_counts()), 1)}
    else:
        _read_yolo(labels, files, layout)
    drop_stray_boxes(labels)
    return labels


def _image_folder(images: Sequence[Path], preferred: Path) -> Path:
    """Return ``preferred`` if it holds all images, perhaps by a link; else their common folder."""
    common = Path(os.path.commonpath(list({image.parent for image in images})))
    candidates = (common, *common.parents)
    if preferred in candidates:
        return preferred
    return next((p for p in candidates if p.resolve() == preferred.resolve()), common)


def _read_yolo(labels: Labels, files: Sequence[Path | None], layout: Layout) -> None:
    names = ClassNames(layout.listing.files, layout.listing.root, layout.manifest)
    for folder in dict.fromkeys(file.parent for file in files if file):
        for number, name in names.of(folder).items():
            labels.category_ids.setdefault(name, number)
    rows = [yolo.read(file, names.of(file.parent)) if file else [] for file in files]
    long_rows = [row for file_rows in rows for row in file_rows if len(row.values) > 4]
    poses = names.poses or yolo.are_poses(long_rows)
    if poses is None:
        note = "rows read as polygons; if they are poses, add kpt_shape to data.yaml"
        labels.notes[note] = len(long_rows)
    elif poses and not names.poses:
        labels.notes["rows read as poses, though no data.yaml gives kpt_shape"] = len(long_rows)
    if empty := files.count(None):
        labels.notes["images without a label file, taken to be empty"] = empty
    for image, file_rows in zip(labels.images, rows, strict=True):
        image.boxes = [yolo.box_of(row, bool(poses)) for row in file_rows]
    labels.relative = True
