"""From whatever a user points at, to splits that ``WLUDataset`` can read."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..formats import coco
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
    settings: dict[str, Any]  # for WLUDataset: ann_file, data_prefix, and maybe split, voc_origin
    labels: Labels  # what those settings read. No image has been opened.

    @property
    def folder(self) -> Path:
        return Path(self.settings["data_prefix"]["img"])


@dataclass
class _Found:
    """A split whose VOC or YOLO files are still to be parsed, or a parsed COCO one."""

    content: Layout | Labels
    key: str | None  # the `split` that selects it


@dataclass
class _Search:
    images: Path | None
    notes: list[str] = field(default_factory=list)
    listings: list[tuple[Path, Listing]] = field(default_factory=list)
    reasons: dict[Path, str] = field(default_factory=dict)
    used: set[Path] = field(default_factory=set)


def find_splits(
    path: Path, val: Path | None = None, images: Path | None = None
) -> tuple[dict[str, Split], list[str]]:
    """Read a dataset's folder, ``data.yaml``, Darknet ``.data``, list of images or COCO file.

    Args:
        val: Labels to take as ``val``, in place of any that ``path`` has.
        images: Where the images are, if not near the labels.

    Returns:
        Those of ``train``, ``val`` and ``test`` that there are, at least one, where labels without
        a split are ``train``. And lines that say what was decided, and why any file is in none.
    """
    for given in filter(None, (path, val, images)):
        if not given.exists():
            raise FileNotFoundError(f"{given} does not exist.")
    search = _Search(images and absolute(images))
    found = _find(absolute(path), search, divided=not val)
    if val:
        own = _find(absolute(val), search, divided=False)
        found["val"] = own.get("val") or own.get("train") or own["test"]

    layouts = [each.content for each in found.values() if isinstance(each.content, Layout)]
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
    """Choose what to read: a manifest, else VOC's lists, else COCO files, else single files."""
    listing = Listing(path, search.images)
    search.listings.append((path, listing))
    if not path.is_dir():
        if path.suffix.lower() == ".json":
            return _coco(path, listing, search, divided and not split_of([path.stem]))
        return _laid_out(path, listing, search)

    own = [file for file in listing.files if is_below(file, path)]
    if manifest := choose_manifest(own, search.notes):
        return _laid_out(manifest, listing, search)
    jsons = [file for file in own if file.suffix.lower() == ".json"]
    files = _coco_files(path, jsons)
    if files and not (listing.with_suffix(".xml") and lists_among(listing)):
        return _coco_splits(path, files, listing, search)
    reason = "COCO files, as the VOC files are read instead (--train and --val choose them)"
    search.reasons |= dict.fromkeys(files, reason)
    try:
        return _laid_out(path, listing, search)
    except LabelError:
        if jsons and not listing.with_suffix(".xml", ".txt"):
            coco.read(jsons[0])  # which says better what is wrong
        raise


def _laid_out(source: Path, listing: Listing, search: _Search) -> dict[str, _Found]:
    layout = find_layout(source, listing)
    search.notes += layout.notes
    search.reasons |= layout.reasons
    search.used.update(layout.lists)
    is_list = source in layout.lists and not layout.manifest
    return {name: _Found(layout, None if is_list else name) for name in layout.splits}


def _split_of_file(file: Path, folder: Path) -> str | None:
    return split_of(file.relative_to(folder).with_suffix("").parts)


def _coco_files(folder: Path, files: list[Path]) -> list[Path]:
    """Pick the files that are meant as COCO labels, even if they are broken."""
    keys = {file: coco.keys_in(file) for file in files}
    # COCO's own folder has captions and unlabelled test sets too.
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
    for split, rivals in named.items():
        plain = [file for file in rivals if file.name.startswith("instances")] or rivals
        plain = [file for file in plain if "trainval" not in file.stem.lower()] or plain
        if len(plain) > 1:
            cause = f"{some(plain)} could each be `{split}`. Give one with --train, and --val."
            raise LabelError(folder, "", cause)
        found[str(split)] = _coco(plain[0], listing, search, divided=False)["train"]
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
    """Account for the files below a folder that was given, or beside files that were read."""
    folders = {file.parent for file in search.used}
    files = {
        file: None
        for path, listing in search.listings
        for file in listing.files
        if file not in search.used and not is_name_list(file)
        if is_below(file, path) or file.parent in folders or file in search.reasons
    }
    return account_for(files, search.reasons)
