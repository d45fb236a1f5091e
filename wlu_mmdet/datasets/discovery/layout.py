"""Which label file belongs to which image, and which image to which split."""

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
    """Where the files of a Pascal VOC or YOLO dataset are. None of its labels is parsed yet."""

    source: Path
    listing: Listing
    manifest: Manifest | None = None
    suffix: str = ""  # of its label files
    pairs: dict[Path, Path] = field(default_factory=dict)  # each labelled image, with its file
    splits: dict[str, list[Path]] = field(default_factory=dict)  # the images of each
    lists: list[Path] = field(default_factory=list)  # that were read
    reasons: dict[Path, str] = field(default_factory=dict)  # why a file is in no split
    notes: list[str] = field(default_factory=list)


def find_layout(source: Path, listing: Listing, whole: bool = False) -> Layout:
    """Lay out a folder, a manifest or a list of images.

    Args:
        whole: Take all of a folder as ``train``, whatever splits it has.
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
        _imagine_images(listing)
    listed, index = read_lists(lists, listing, layout.notes)
    others = _pair(layout, index, whole)

    if source.is_dir():
        images = _images_of_folder(layout, listed, whole)
        named = {image: _named_split(source, layout.pairs.get(image), image) for image in images}
        splits = dict(train=images) if whole else assign_splits(named, listed)
    else:
        splits = listed
    for split, images in splits.items():
        if usable := _usable(layout, split, images, others):
            layout.splits[split] = usable
    if not layout.splits:
        raise LabelError(source, "", " ".join(["no labelled images were found.", *layout.notes]))
    return layout


def assign_splits(
    named: Mapping[Path, str | None], listed: Mapping[str, Sequence[Path]]
) -> dict[str, list[Path]]:
    """Give images the split of their list, or else of their name.

    Those with neither are for training only if no others are: they may be copies of test images.
    """
    splits = defaultdict(list)
    for split, images in listed.items():
        if known := [image for image in images if image in named]:
            splits[split] = known
    with_list, taken = set(splits), {image for images in splits.values() for image in images}
    rest = {image: split for image, split in named.items() if image not in taken}
    unnamed = None if "train" in rest.values() else "train"
    for image, own in rest.items():
        if (chosen := own or unnamed) and chosen not in with_list:
            splits[chosen].append(image)
    return dict(splits)


def _named_split(source: Path, *paths: Path | None) -> str | None:
    below = (p.parts[len(source.parts) : -1] for p in paths if p and is_below(p, source))
    return next(filter(None, map(split_of, below)), None)


def _imagine_images(listing: Listing) -> None:
    """VOC labels can be evaluated without their images, under the names that they give them."""
    for file in listing.with_suffix(".xml"):
        if name := written_path(written_name(file)).name:
            listing.files[(listing.folder or file.parent) / name] = None


def _pair(layout: Layout, index: Index, whole: bool) -> set[Path]:
    """Pair the files of the format that labels the most images. Return those of the other."""
    source, not_labels = layout.source, set(layout.lists)
    voc_first = source.is_dir() or "ImageSets" in source.parts[-3:]
    found = {}
    for suffix in _FORMATS if voc_first else reversed(_FORMATS):
        files = layout.listing.with_suffix(suffix)
        files = [file for file in files if file not in not_labels and not _is_about_dataset(file)]
        own = [file for file in files if is_below(file, source)]
        found[suffix] = pair_files(own or files, index, layout.reasons)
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
    """List a folder's labelled images, and those that lie or are listed with them."""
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


def _usable(layout: Layout, split: str, images: Iterable[Path], others: set[Path]) -> list[Path]:
    """Keep the labelled images of a split, and in YOLO, those that have no file for being empty."""
    real: dict[Path, Path] = {}
    kept: dict[tuple[Path, str], Path] = {}
    for image in images:
        if image not in layout.pairs and (layout.suffix == ".xml" or image in others):
            layout.reasons[image] = f"images without a {_FORMATS[layout.suffix]} file"
            continue
        folder = real.get(image.parent) or real.setdefault(image.parent, image.parent.resolve())
        if kept.setdefault((folder, image.name), image) != image:
            layout.reasons[image] = "images that a link to their folder repeats"
    if not any(image in layout.pairs for image in kept.values()):
        layout.reasons |= dict.fromkeys(kept.values(), f"`{split}` images, none with labels")
        return []
    return list(kept.values())
