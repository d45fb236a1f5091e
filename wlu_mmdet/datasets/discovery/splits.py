"""Find the splits of a dataset, and the ``WLUDataset`` settings that read them."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..formats import coco
from ..formats.reading import files_in
from ..formats.unsupported import refuse_unsupported
from ..labels import LabelError, Labels
from .layout import Layout, find_layout
from .listing import Listing, absolute, account_for, is_below, some
from .lists import lists_among
from .loading import decide_origin, divide, files_of, read_coco, read_split
from .manifests import choose_manifest, is_name_list
from .pairing import place_images
from .words import split_of


@dataclass
class Split:
    """The settings and the labels of one split."""

    settings: dict[str, Any]  # for WLUDataset: ann_file, data_prefix, and maybe split, voc_origin
    labels: Labels  # as read with these settings, but not yet checked against the images

    @property
    def folder(self) -> Path:
        """The image folder."""
        return Path(self.settings["data_prefix"]["img"])


@dataclass
class _Found:
    """One split: a VOC or YOLO layout that is not yet parsed, or parsed COCO labels."""

    content: Layout | Labels
    key: str | None  # the `split` argument for WLUDataset


@dataclass
class _Search:
    """The state of one call of :func:`find_splits`."""

    images: Path | None
    notes: list[str] = field(default_factory=list)
    listings: list[tuple[Path, Listing]] = field(default_factory=list)
    reasons: dict[Path, str] = field(default_factory=dict)
    used: set[Path] = field(default_factory=set)


def find_splits(
    path: Path, val: Path | None = None, images: Path | None = None
) -> tuple[dict[str, Split], list[str]]:
    """Find and read the splits of a dataset.

    Args:
        path: A folder, ``data.yaml``, Darknet ``.data`` file, list of images or COCO file.
        val: Labels to use as ``val``, instead of the validation split in ``path``.
        images: The image folder, if it is not near the labels.

    Returns:
        The splits by name: at least one of ``train``, ``val`` and ``test``. Labels that name no
        split are ``train``. Also messages about what was inferred and which files are unused.
    """
    for given in filter(None, (path, val, images)):
        if not given.exists():
            raise FileNotFoundError(f"{given} does not exist.")
    search = _Search(images and absolute(images))
    try:
        return _read_splits(path, val, search)
    except LabelError as error:
        place = absolute(Path(error.args[0]))
        refuse_unsupported(files_in(place) if place.is_dir() else filter(Path.is_file, [place]))
        raise


def _read_splits(
    path: Path, val: Path | None, search: _Search
) -> tuple[dict[str, Split], list[str]]:
    found = _find(absolute(path), search, divided=not val)
    if val:
        val_splits = _find(absolute(val), search, divided=False)
        found["val"] = val_splits.get("val") or val_splits.get("train") or val_splits["test"]

    layouts = [split.content for split in found.values() if isinstance(split.content, Layout)]
    origin = 0
    if voc := [layout for layout in layouts if layout.suffix == ".xml"]:
        origin, remark = decide_origin(voc)
        search.notes.append(remark)
    names = [name for name in ("train", "val", "test") if name in found]
    splits: dict[str, Split] = {name: _open(found[name], origin, search) for name in names}
    for name in names[1:]:
        if not splits[name].labels.class_counts():
            search.notes.append(f"The `{name}` split has no boxes, and is left out.")
            del splits[name]
    return splits, list(dict.fromkeys(search.notes + _unused(search)))


def _find(path: Path, search: _Search, divided: bool) -> dict[str, _Found]:
    """Return the splits from a manifest, else VOC lists, else COCO files, else per-image files."""
    listing = Listing(path, search.images)
    search.listings.append((path, listing))
    if not path.is_dir():
        if path.suffix.lower() == ".json":
            return _coco(path, listing, search, divided and not split_of([path.stem]))
        return _laid_out(path, listing, search)

    inside = [file for file in listing.files if is_below(file, path)]
    if manifest := choose_manifest(inside, search.notes):
        return _laid_out(manifest, listing, search)
    jsons = [file for file in inside if file.suffix.lower() == ".json"]
    files = _coco_files(path, jsons)
    if files and not (listing.with_suffix(".xml") and lists_among(listing)):
        return _coco_splits(path, files, listing, search)
    reason = "COCO files, as the VOC files are read instead (--train and --val choose them)"
    search.reasons |= dict.fromkeys(files, reason)
    try:
        return _laid_out(path, listing, search)
    except LabelError:
        if jsons and not listing.with_suffix(".xml", ".txt"):
            coco.read(jsons[0])  # raises a more specific error
        raise


def _laid_out(source: Path, listing: Listing, search: _Search) -> dict[str, _Found]:
    layout = find_layout(source, listing)
    labelled = {image for image, file in layout.pairs.items() if is_below(file, source)}
    unused = labelled.difference(*layout.splits.values())
    if len(unused) > len(labelled) / 2:
        cause = (
            f"{len(unused):,} of its {len(labelled):,} labelled images are in no split, such as "
            f"{min(unused)}. Name the lists or folders to use, as --train and --val or as LABELS."
        )
        raise LabelError(source, "", cause)
    search.notes += layout.notes
    search.reasons |= layout.reasons
    search.used.update(layout.lists)
    is_list = source in layout.lists and not layout.manifest
    return {name: _Found(layout, None if is_list else name) for name in layout.splits}


def _split_of_file(file: Path, folder: Path) -> str | None:
    return split_of(file.relative_to(folder).with_suffix("").parts)


def _coco_files(folder: Path, files: list[Path]) -> list[Path]:
    """Return the JSON files that look like COCO labels, even if they are broken."""
    keys = {file: coco.keys_in(file) for file in files}
    # The COCO dataset also has files of captions and of unlabelled test sets.
    with_boxes = any(file.name.startswith("instances") and "bbox" in keys[file] for file in files)
    return [
        file
        for file in files
        if len(keys[file]) >= (1 if _split_of_file(file, folder) else 2)
        and ("bbox" in keys[file] or file.name.startswith("instances") or not with_boxes)
    ]


def _coco_splits(
    folder: Path, files: list[Path], listing: Listing, search: _Search
) -> dict[str, _Found]:
    named = defaultdict(list)
    for file in files:
        named[_split_of_file(file, folder)].append(file)
    unnamed = named.pop(None, [])
    if not named and len(unnamed) == 1:
        return _coco(unnamed[0], listing, search, divided=True)
    if "train" not in named and unnamed:
        named["train"] = unnamed
    found = {}
    for split, candidates in named.items():
        preferred = [file for file in candidates if file.name.startswith("instances")] or candidates
        preferred = [file for file in preferred if "trainval" not in file.stem.lower()] or preferred
        if len(preferred) > 1:
            cause = f"{some(preferred)} could each be `{split}`. Give one with --train, and --val."
            raise LabelError(folder, "", cause)
        found[str(split)] = _coco(preferred[0], listing, search, divided=False)["train"]
    return found


def _coco(file: Path, listing: Listing, search: _Search, divided: bool) -> dict[str, _Found]:
    labels = read_coco(file)
    place_images(labels, search.images, listing)
    if not labels.folder and labels.class_counts():
        cause = "no folder near the labels holds it. Give --images."
        raise LabelError(file, labels.images[0].name, cause)
    splits = divide(labels, listing, search.notes) if divided else dict(train=labels)
    if len(splits) > 1:
        search.used.update(path for _, path in lists_among(listing))
    return {name: _Found(part, name if len(splits) > 1 else None) for name, part in splits.items()}


def _open(found: _Found, voc_origin: int, search: _Search) -> Split:
    settings: dict[str, Any] = dict(ann_file=str(found.content.source))
    if found.key:
        settings["split"] = found.key
    if isinstance(layout := found.content, Layout):
        labels = read_split(layout, found.key or "train", voc_origin)
        search.used.update(files_of(layout, found.key or "train"))
        if layout.suffix == ".xml":
            settings["voc_origin"] = voc_origin
    else:
        labels = layout
    folder = labels.folder or labels.source.parent
    if labels is layout:
        search.used.update([labels.source, *(absolute(folder / i.name) for i in labels.images)])
    return Split(dict(settings, data_prefix=dict(img=str(folder))), labels)


def _unused(search: _Search) -> list[str]:
    """Return warnings about unused files below a given folder, or beside files that were read."""
    folders = {file.parent for file in search.used}
    files = {
        file: None
        for path, listing in search.listings
        for file in listing.files
        if file not in search.used and not is_name_list(file)
        if is_below(file, path) or file.parent in folders or file in search.reasons
    }
    return account_for(files, search.reasons)
