"""Read the lists of a split's images that Pascal VOC, Darknet and ``data.yaml`` use."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from ..formats.reading import read_lines
from .index import Index, written_path
from .listing import Listing, absolute, is_below, is_image, some
from .manifests import Manifest
from .words import SPLITS, is_split, split_of, words

_ROW_OF_NUMBERS = re.compile(rb"\W*\d+([ \t]+[-+.,\deE]+){4}")


class ImageList(NamedTuple):
    """A text file that lists the images of a split, or a folder that holds them."""

    name: str  # gives the split, such as "val2017"
    path: Path


def lists_among(listing: Listing) -> list[ImageList]:
    """Return the image lists: text files that are named for a split and are not YOLO labels."""
    stems = {image.stem for image in listing.images()}
    by_folder = defaultdict(list)
    for file in listing.with_suffix(".txt"):
        named = file.stem.lower() in SPLITS or (file.stem not in stems and split_of([file.stem]))
        if named and is_below(file, listing.root) and not _is_labels(file):
            by_folder[file.parent].append(file)
    # Skip VOC's lists for other tasks (beside `Main`) and for single classes (`cat_train.txt`).
    return [
        ImageList(file.stem, file)
        for folder, files in by_folder.items()
        if folder.name == "Main" or folder.parent / "Main" not in by_folder
        for file in [file for file in files if is_split(file.stem)] or files
    ]


def _is_labels(file: Path) -> bool:
    with file.open("rb") as opened:
        start = opened.read(200)
    return not start.strip() or bool(_ROW_OF_NUMBERS.match(start))


def lists_of(manifest: Manifest, folder: Path | None, notes: list[str]) -> list[ImageList]:
    """Return the image lists and folders that a manifest names. Append warnings to ``notes``.

    If an entry can mean several paths, the image folder ``folder`` is preferred.
    """
    lists = []
    for key, entry in manifest.entries():
        if not (paths := manifest.locate(entry)):
            notes.append(f"{manifest.file}: its `{key}` does not exist, and is left out: {entry}")
            continue
        path = next((p for p in paths if folder and p.resolve() == folder.resolve()), paths[0])
        if others := [other for other in paths if other.resolve() != path.resolve()]:
            notes.append(f"{manifest.file}: its `{key}` is read as {path}, not {some(others)}.")
        lists.append(ImageList(key, path))
    return lists


def read_lists(
    lists: Sequence[ImageList], listing: Listing, notes: list[str]
) -> tuple[dict[str, list[Path]], Index]:
    """Read image lists. A ``trainval`` list adds its images to ``train``, except those in ``val``.

    Args:
        lists: The lists to read.
        listing: The dataset's files. The folders that the lists refer to are added to it.
        notes: Receives warnings about missing images.

    Returns:
        The images of each split, and an index of the images that the lists can refer to.
    """
    lines = {path: _lines(path, listing.root) for _, path in lists if not path.is_dir()}
    listed_folders = {image.parent for found in lines.values() for image in found.values() if image}
    listed_folders |= {path for _, path in lists if path not in lines}
    for folder in sorted(listed_folders):
        listing.add(folder)
    folders = {*listed_folders, listing.folder} if listing.folder else None
    images = [i for i in listing.images() if not folders or any(p in folders for p in i.parents)]
    index = Index(images, listing.root)

    splits: dict[str, list[Path]] = defaultdict(list)
    trainval: list[Path] = []
    for name, path in lists:
        split = split_of([name]) or "train"
        if path in lines:
            found = _images_of(path, split, lines[path], index, notes)
        else:
            found = [image for image in images if is_below(image, path)]
        (trainval if "trainval" in "".join(words(name)) else splits[split]).extend(found)
    val = set(splits["val"])
    splits["train"] += [image for image in trainval if image not in val]
    return {split: list(dict.fromkeys(found)) for split, found in splits.items() if found}, index


def _lines(file: Path, root: Path) -> dict[str, Path | None]:
    """Map each line of a list to the image at exactly that path, or to None."""

    def exact(line: str) -> Path | None:
        if not is_image(written := Path(written_path(line))):
            return None
        paths: Iterable[Path] = (base / written for base in (file.parent, root, file.parent.parent))
        return next(map(absolute, filter(os.path.isfile, paths)), None)

    return {line: exact(line) for line in read_lines(file) if line}


def _images_of(
    file: Path, split: str, lines: dict[str, Path | None], index: Index, notes: list[str]
) -> list[Path]:
    images, missing = [], []
    for line, exact in lines.items():
        spellings = (written_path(text) for text in (line, line.split()[0]))
        if image := exact or next(
            filter(None, (index.find(s, file, split) for s in spellings)), None
        ):
            images.append(image)
        else:
            missing.append(line)
    if missing:
        notes.append(f"{file}: {len(missing):,} of its images are missing: {some(missing)}.")
    return images
