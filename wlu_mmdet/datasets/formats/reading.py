"""Find and read the files of a dataset."""

import os
from collections.abc import Container, Iterator
from pathlib import Path

from ..labels import LabelError

# Some builds of OpenCV cannot decode all of these. Such an image is reported, not skipped.
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".jxl", ".png", ".bmp", ".gif", ".webp"),
    *(".avif", ".heic", ".heif", ".tif", ".tiff", ".exr", ".hdr", ".pbm", ".pgm", ".ppm", ".pnm"),
}
MAX_BYTES = 2 * 10**9  # per file: four times COCO's train2017, and about 12 GB once parsed


def files_in(folder: Path, suffixes: Container[str] | None = None) -> list[Path]:
    """Return the sorted files below ``folder``, without hidden files and folders.

    ``suffixes`` are in lower case, and match in any case. Links to folders are followed, unless
    they form a cycle.
    """
    files = _walk(folder, ())
    return [file for file in files if suffixes is None or file.suffix.lower() in suffixes]


def _walk(folder: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    real = Path(os.path.realpath(folder))
    if any(path.is_relative_to(real) for path in ancestors):
        return
    _, folders, files = next(os.walk(folder), ("", [], []))
    for name, is_folder in sorted([(n, True) for n in folders] + [(n, False) for n in files]):
        if not name.startswith("."):
            yield from _walk(folder / name, (*ancestors, real)) if is_folder else [folder / name]


def read_bytes(file: Path) -> bytes:
    """Return a file's content. Raise ``LabelError`` if the file is larger than ``MAX_BYTES``."""
    if (size := file.stat().st_size) > MAX_BYTES:
        raise LabelError(file, "", f"it has {size / 1e9:.1f} GB, and the limit is 2. Split it.")
    return file.read_bytes()


def read_lines(file: Path) -> list[str]:
    """Return a UTF-8 file's lines, without the spaces around them."""
    try:
        return [line.strip() for line in read_bytes(file).decode("utf-8-sig").splitlines()]
    except UnicodeDecodeError:
        raise LabelError(file, "", "it is not UTF-8 text. Save it as UTF-8.") from None
