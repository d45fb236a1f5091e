"""Find the images and videos to predict on, and choose names for their output pictures."""

import contextlib
import os
from collections import Counter
from collections.abc import Sequence
from itertools import chain, count
from pathlib import Path

from PIL import Image

from ...datasets.formats.reading import IMAGE_SUFFIXES, files_in
from .results import OUTPUTS, written_files

VIDEO_SUFFIXES = {
    *(".3gp", ".asf", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg"),
    *(".mts", ".mxf", ".ogv", ".ts", ".vob", ".webm", ".wmv"),
}
_NAME_BYTES = 230  # file systems allow 255; the rest is room for a number and a suffix


def is_video(path: Path) -> bool:
    """Return whether a file has several frames: a video, an animated GIF or a TIFF stack."""
    if path.suffix.lower() in (".gif", ".tif", ".tiff"):
        unreadable = (OSError, EOFError, SyntaxError, Image.DecompressionBombError)
        with contextlib.suppress(*unreadable), Image.open(path) as image:
            size = image.size
            image.seek(1)
            return image.size == size  # smaller pages are previews of the first
    return path.suffix.lower() in VIDEO_SUFFIXES


def find_inputs(paths: Sequence[Path]) -> tuple[dict[Path, str], Counter[str]]:
    """Find images and videos, except those that an earlier run wrote inside a given folder.

    Args:
        paths: Files, and folders to search recursively.

    Returns:
        A unique stem for the output picture of each file, and the counts of other files by suffix.
    """
    relative: dict[Path, Path] = {}
    others: Counter[str] = Counter()
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist.")
        files = files_in(path) if path.is_dir() else [path]
        folders = {folder for file in files for folder in file.parents if folder.name in OUTPUTS}
        # An output folder is not skipped if the user names it, or a path inside it.
        earlier = {folder.parent for folder in folders if folder.parent.is_relative_to(path)}
        written = {file for out in earlier for file in written_files(out)}
        for file in files:
            if file != path and file.suffix.lower() not in IMAGE_SUFFIXES | VIDEO_SUFFIXES:
                others[file.suffix.lower() or file.name] += 1
            elif file not in written:
                relative.setdefault(
                    file, file.relative_to(path) if path.is_dir() else Path(file.name)
                )
    if not relative:
        raise ValueError(f"There are no images or videos in {', '.join(map(str, paths))}.")
    return dict(zip(relative, distinct_stems(list(relative.values())), strict=True)), others


def distinct_stems(files: Sequence[Path]) -> list[str]:
    """Return a name for each file, unique even if case is ignored. Suffixes stay only if needed.

    >>> distinct_stems([Path("a.jpg"), Path("b/c.jpg"), Path("b/C.png"), Path("b/c.jpg")])
    ['a', 'b/c.jpg', 'b/C.png', 'b/c.jpg_3']
    """
    counts = Counter(str(file.with_suffix("")).casefold() for file in files)
    stems: dict[str, str] = {}
    for file in files:
        stem = file.name if counts[str(file.with_suffix("")).casefold()] > 1 else file.stem
        while len(os.fsencode(stem)) > _NAME_BYTES:
            stem = stem[:-1]
        numbers = chain([""], (f"_{number}" for number in count(len(stems))))
        names = ((file.parent / f"{stem}{number}").as_posix() for number in numbers)
        name = next(name for name in names if name.casefold() not in stems)
        stems[name.casefold()] = name
    return list(stems.values())
