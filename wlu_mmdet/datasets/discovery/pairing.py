"""Pair label files with their images."""

import os
from collections.abc import Sequence
from pathlib import Path, PurePath

from ..formats import voc
from ..formats.reading import IMAGE_SUFFIXES, files_in
from ..labels import LabelError, Labels
from .index import Index, key_of, written_path
from .listing import Listing, absolute, root_of
from .words import split_of


def pair_files(files: Sequence[Path], index: Index, reasons: dict[Path, str]) -> dict[Path, Path]:
    """Map images to their VOC or YOLO files. Say in ``reasons`` why the other files have none."""
    lengths = {file: index.matches(file)[0] for file in files}
    whole = {file for file in files if lengths[file] == len(key_of(file))}
    # Where labels lie exactly as their images do, a namesake elsewhere is not a match.
    mirrored = {file.parent for file in whole}
    all_mirrored = len(whole) >= sum(map(bool, lengths.values())) / 2
    ranks = {file: (lengths[file], _is_at_home(file, index)) for file in files}

    pairs: dict[Path, Path] = {}
    for file in sorted(files, key=ranks.__getitem__, reverse=True):
        by_path = file in whole or not (all_mirrored or file.parent in mirrored)
        if not (image := _image_of(file, index, by_path)):
            reasons[file] = f"{file.suffix.lower()} files without an image of their own"
        elif ranks[rival := pairs.setdefault(image, file)] > ranks[file]:
            reasons[file] = "label files of an image that has a nearer one"
        elif rival != file:
            cause = f"both {rival} and {file} label it. Give the folder of one with --train."
            raise LabelError(image, "", cause)
    return pairs


def _is_at_home(file: Path, index: Index) -> bool:
    home = "annotations" if file.suffix.lower() == ".xml" else "labels"
    return home in map(str.lower, index.folders(file))


def _image_of(file: Path, index: Index, by_path: bool) -> Path | None:
    split = split_of(index.folders(file))
    matches = index.matches(file)[1] if by_path else []
    # Files get renamed while VOC's <filename> stays, so the XML file's own name comes first.
    written = written_path(written_name(file)) if len(matches) != 1 else None
    image = None
    if matches:
        same = written and written.stem == file.stem
        image = index.find(file.with_name(written.name) if written and same else file, file, split)
    elif written and written.name and (by_path or written.stem != file.stem):
        image = index.find(file.parent / written.name, file, split)
    of_another_split = image and split and split_of(index.folders(image)) not in (None, split)
    return None if of_another_split else image


def written_name(file: Path) -> str:
    """Return the name that a VOC file gives its image, if it is one and does."""
    try:
        return voc.image_name(file) if file.suffix.lower() == ".xml" else ""
    except LabelError:
        return ""


def place_images(labels: Labels, folder: Path | None, listing: Listing | None = None) -> None:
    """Find the images of a COCO file, in ``folder`` or else near it, and name them from there."""
    source, labels.folder = labels.source, folder
    if folder and all(map(os.path.isfile, (folder / image.name for image in labels.images))):
        return
    if folder:
        index = Index(files_in(folder, IMAGE_SUFFIXES), root_of(source.parent))
    else:
        listing = listing or Listing(source)
        index = Index(listing.images(), listing.root)
    split = split_of([*index.folders(source), source.stem])

    def find(written: PurePath) -> Path | None:
        # A bare name says nothing of its folder, so the split's name is the better guide.
        bases = [folder] if folder else source.parents[:2] if len(written.parts) > 1 else []
        exact = filter(os.path.isfile, (absolute(base / written) for base in bases))
        return next(exact, None) or index.find(written, source, split)

    found, bases, owners = [], set(), dict[Path, PurePath]()
    for image in labels.images:
        if (written := written_path(image.name)).name and (path := find(written)):
            if (rival := owners.setdefault(path, written)) != written:
                raise LabelError(source, image.name, f"both it and {rival} lead to {path}.")
            found.append((image, path))
            in_full = path.parts[-len(written.parts) :] == written.parts and not written.root
            bases.add(path.parents[len(written.parts) - 1] if in_full else path.parent)
    if not found:
        return
    labels.folder = folder or Path(os.path.commonpath(list(bases)))
    for image, path in found:
        if absolute(labels.folder / image.name) != path:
            image.name = Path(os.path.relpath(path, labels.folder)).as_posix()
            labels.notes["images that are not where it says, found by the end of their path"] += 1
