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
    """Return a mapping from images to their VOC or YOLO label files.

    Args:
        files: The label files.
        index: The images.
        reasons: Receives, for each label file that gets no image, the reason.

    Raises:
        LabelError: If two label files match one image equally well.
    """
    lengths = {file: index.matches(file)[0] for file in files}
    full_matches = {file for file in files if lengths[file] == len(key_of(file))}
    # If the label folders mirror the image folders, an image of the same name elsewhere is wrong.
    mirrored = {file.parent for file in full_matches}
    all_mirrored = len(full_matches) >= sum(map(bool, lengths.values())) / 2
    ranks = {file: (lengths[file], _is_in_label_folder(file, index)) for file in files}

    pairs: dict[Path, Path] = {}
    for file in sorted(files, key=ranks.__getitem__, reverse=True):
        by_path = file in full_matches or not (all_mirrored or file.parent in mirrored)
        if not (image := _image_of(file, index, by_path)):
            reasons[file] = f"{file.suffix.lower()} files without a matching image"
        elif ranks[other := pairs.setdefault(image, file)] > ranks[file]:
            reasons[file] = "label files whose image has a better matching label file"
        elif other != file:
            cause = f"both {other} and {file} label it. Give the folder of one with --train."
            raise LabelError(image, "", cause)
    return pairs


def _is_in_label_folder(file: Path, index: Index) -> bool:
    usual_name = "annotations" if file.suffix.lower() == ".xml" else "labels"
    return usual_name in map(str.lower, index.folders(file))


def _image_of(file: Path, index: Index, by_path: bool) -> Path | None:
    split = split_of(index.folders(file))
    matches = index.matches(file)[1] if by_path else []
    # VOC's <filename> is often outdated after renaming, so prefer the name of the XML file.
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
    """Return the ``<filename>`` of a VOC file, or "" for any other file or a broken one."""
    try:
        return voc.image_name(file) if file.suffix.lower() == ".xml" else ""
    except LabelError:
        return ""


def place_images(labels: Labels, folder: Path | None, listing: Listing | None = None) -> None:
    """Find the images of a COCO file, and update ``labels.folder`` and the image names in place.

    Args:
        labels: The content of the COCO file.
        folder: The image folder. If None, the images are searched for near the COCO file.
        listing: The dataset's files, if they are already listed.
    """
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
        # For a name without a folder, use the index, which prefers images of the same split.
        bases = [folder] if folder else source.parents[:2] if len(written.parts) > 1 else []
        exact = filter(os.path.isfile, (absolute(base / written) for base in bases))
        return next(exact, None) or index.find(written, source, split)

    found, bases, names_by_path = [], set(), dict[Path, PurePath]()
    for image in labels.images:
        if (written := written_path(image.name)).name and (path := find(written)):
            if (other := names_by_path.setdefault(path, written)) != written:
                raise LabelError(source, image.name, f"both it and {other} lead to {path}.")
            found.append((image, path))
            full_match = path.parts[-len(written.parts) :] == written.parts and not written.root
            bases.add(path.parents[len(written.parts) - 1] if full_match else path.parent)
    if not found:
        return
    labels.folder = folder or Path(os.path.commonpath(list(bases)))
    for image, path in found:
        if absolute(labels.folder / image.name) != path:
            image.name = Path(os.path.relpath(path, labels.folder)).as_posix()
            labels.notes["images not at their file_name, found by the end of their path"] += 1
