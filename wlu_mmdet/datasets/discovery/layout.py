"""Assign label files to images, and images to splits."""

import filecmp
import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..labels import LabelError
from .index import Index, written_path
from .listing import Listing, is_below
from .lists import ImageList, lists_among, lists_of, read_lists
from .manifests import MANIFESTS, Manifest, is_name_list
from .pairing import pair_files, written_name
from .words import is_split, split_of

_FORMATS = {".xml": "Pascal VOC", ".txt": "YOLO"}


@dataclass
class Layout:
    """The files of a Pascal VOC or YOLO dataset, before any labels are parsed."""

    source: Path
    listing: Listing
    manifest: Manifest | None = None
    suffix: str = ""  # of the label files: ".xml" or ".txt"
    pairs: dict[Path, Path] = field(default_factory=dict)  # image -> label file
    splits: dict[str, list[Path]] = field(default_factory=dict)  # split -> images
    lists: list[Path] = field(default_factory=list)  # the image lists that were read
    reasons: dict[Path, str] = field(default_factory=dict)  # why a file is in no split
    notes: list[str] = field(default_factory=list)


def find_layout(source: Path, listing: Listing, whole: bool = False) -> Layout:
    """Return the layout of a Pascal VOC or YOLO dataset.

    Args:
        source: A folder, a manifest or a list of images.
        listing: The dataset's files.
        whole: Put all images of a folder into ``train``, even if the folder has splits.

    Raises:
        LabelError: If there are no labelled images.
    """
    layout = Layout(source, listing)
    if source.is_dir():
        lists = [] if whole else lists_among(listing)
    elif source.suffix.lower() in MANIFESTS:
        layout.manifest = Manifest(source)
        lists = lists_of(layout.manifest, listing.folder, layout.notes)
    elif source.suffix.lower() == ".txt":
        lists = [ImageList("train", source)]
    else:
        raise LabelError(source, "", "it is not COCO JSON, Pascal VOC or YOLO labels.")
    layout.lists = [path for _, path in lists]
    if not listing.images():
        _add_placeholder_images(listing)
    listed, index = read_lists(lists, listing, layout.notes)
    in_other_format = _pair(layout, index, whole)
    _refuse_unlabelled_copies(layout, listed)

    if source.is_dir():
        images = _images_of_folder(layout, listed, whole)
        named = {image: _named_split(source, layout.pairs.get(image), image) for image in images}
        splits = dict(train=images) if whole else assign_splits(named, listed)
    else:
        splits = listed
    for split, images in splits.items():
        if usable := _usable(layout, split, images, in_other_format):
            layout.splits[split] = usable
    if not layout.splits:
        raise LabelError(source, "", " ".join(["no labelled images were found.", *layout.notes]))
    return layout


def assign_splits(
    named: Mapping[Path, str | None], listed: Mapping[str, Sequence[Path]]
) -> dict[str, list[Path]]:
    """Return the images of each split. Image lists take priority over folder names.

    An image that is in no list and whose path names no split may be a copy of a test image. It
    goes into ``train`` only if no list or folder name gives training images.

    Args:
        named: Every image, with the split that its path names, or None.
        listed: The images of each split that has a list.
    """
    splits = defaultdict(list)
    for split, images in listed.items():
        if known := [image for image in images if image in named]:
            splits[split] = known
    listed_splits, taken = set(splits), {image for images in splits.values() for image in images}
    rest = {image: split for image, split in named.items() if image not in taken}
    default_split = None if "train" in rest.values() else "train"
    for image, named_split in rest.items():
        if (chosen := named_split or default_split) and chosen not in listed_splits:
            splits[chosen].append(image)
    return dict(splits)


def _refuse_unlabelled_copies(layout: Layout, listed: Mapping[str, list[Path]]) -> None:
    """Raise ``LabelError`` if a list leads to one copy of an image, and its label to another."""
    in_lists = {image for images in listed.values() for image in images}
    unlisted = {image.name: image for image in layout.pairs if image not in in_lists}
    for image in sorted(in_lists - layout.pairs.keys()):
        other = unlisted.get(image.name)
        if other and (layout.suffix == ".xml" or filecmp.cmp(image, other, shallow=False)):
            cause = (
                f"its lists lead to {image}, but the labels to {other}. Which folder holds the "
                "dataset's images? Give it as --images."
            )
            raise LabelError(layout.source, "", cause)


def _named_split(source: Path, *paths: Path | None) -> str | None:
    below = (p.parts[len(source.parts) : -1] for p in paths if p and is_below(p, source))
    return next(filter(None, map(split_of, below)), None)


def _add_placeholder_images(listing: Listing) -> None:
    """Add the image paths that VOC files name, so that labels can be evaluated without images."""
    for file in listing.with_suffix(".xml"):
        if name := written_path(written_name(file)).name:
            listing.files[(listing.folder or file.parent) / name] = None


def _pair(layout: Layout, index: Index, whole: bool) -> set[Path]:
    """Choose VOC or YOLO, and fill ``layout.pairs``. Return the images labelled in the other."""
    source, not_labels = layout.source, set(layout.lists)
    voc_first = source.is_dir() or "ImageSets" in source.parts[-3:]
    found = {}
    for suffix in _FORMATS if voc_first else reversed(_FORMATS):
        files = layout.listing.with_suffix(suffix)
        files = [file for file in files if file not in not_labels and not _is_about_dataset(file)]
        inside = [file for file in files if is_below(file, source)]
        found[suffix] = pair_files(inside or files, index, layout.reasons)
    by_count = source.is_dir() and not whole
    layout.suffix = max(found, key=lambda s: len(found[s]) if by_count else bool(found[s]))
    layout.pairs = found.pop(layout.suffix)
    ((suffix, others),) = found.items()
    reason = f"{_FORMATS[suffix]} files, as the {_FORMATS[layout.suffix]} files are read instead"
    layout.reasons |= dict.fromkeys(others.values(), f"{reason} (--train chooses a folder)")
    return set(others)


def _is_about_dataset(file: Path) -> bool:
    about = file.name.upper().startswith(("README.", "LICENSE."))
    return about or is_name_list(file) or "ImageSets" in file.parts[-3:]


def _images_of_folder(layout: Layout, listed: Mapping[str, list[Path]], whole: bool) -> list[Path]:
    """Return a folder's labelled images, and the unlabelled images beside them or in its lists."""
    source, given = layout.source, layout.listing.folder
    labelled = {i for i, f in layout.pairs.items() if is_below(i, source) or is_below(f, source)}
    folders = {image.parent for image in labelled}
    named = {image for images in listed.values() for image in images if is_below(image, source)}

    def belongs(image: Path) -> bool:
        if image in layout.pairs:
            return image in labelled
        if image.parent in folders or image in named:
            return True
        layout.reasons[image] = "images in a folder without labels"
        of_source = not is_split(source.name) or not folders.isdisjoint(image.parents)
        return whole and of_source and bool(given and is_below(image, given))

    return sorted(filter(belongs, layout.listing.images()), key=lambda image: image.parts)


def _usable(
    layout: Layout, split: str, images: Iterable[Path], in_other_format: set[Path]
) -> list[Path]:
    """Return a split's labelled images and, for YOLO, the background images without a file."""
    resolve = functools.cache(Path.resolve)
    kept: dict[tuple[Path, str], Path] = {}
    for image in images:
        if image not in layout.pairs and (layout.suffix == ".xml" or image in in_other_format):
            layout.reasons[image] = f"images without a {_FORMATS[layout.suffix]} file"
            continue
        folder = resolve(image.parent)
        if kept.setdefault((folder, image.name), image) != image:
            layout.reasons[image] = "duplicate images, found again through a link to their folder"
    if not any(image in layout.pairs for image in kept.values()):
        layout.reasons |= dict.fromkeys(kept.values(), f"`{split}` images, none with labels")
        return []
    return list(kept.values())
