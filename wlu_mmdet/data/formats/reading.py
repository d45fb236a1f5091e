"""Find and read the files of a dataset."""

from collections.abc import Container
from pathlib import Path

from ..labels import LabelError


def files_in(folder: Path, suffixes: Container[str]) -> list[Path]:
    """List the files below ``folder`` with these suffixes in any case, but no hidden ones."""
    return [
        file
        for file in sorted(folder.rglob("*"))
        if file.suffix.lower() in suffixes
        and not any(part.startswith(".") for part in file.relative_to(folder).parts)
        and not file.is_dir()
    ]


def read_lines(file: Path) -> list[str]:
    """Return a UTF-8 file's lines, without the spaces around them."""
    try:
        return [line.strip() for line in file.read_text("utf-8-sig").splitlines()]
    except UnicodeDecodeError:
        raise LabelError(file, "", "it is not UTF-8 text. Save it as UTF-8.") from None
