"""Write files whole or not at all."""

import contextlib
import csv
import functools
import hashlib
import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes ``path`` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _clean_once(path.parent.absolute())
    scratch = path.with_name(f".partial-{os.getpid()}{path.suffix}")
    try:
        yield scratch
        with scratch.open("r+b") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def remove_abandoned_files(folder: Path) -> None:
    """Remove the scratch files of :func:`replacing` whose process was killed."""
    for file in folder.glob(".partial-*"):
        owner = re.fullmatch(r"\.partial-(\d{1,9})(\.\w+)?", file.name)
        # In a container, each run may have the same process number as the last.
        if owner and (int(owner[1]) == os.getpid() or not psutil.pid_exists(int(owner[1]))):
            with contextlib.suppress(OSError):  # another user's, or just removed
                file.unlink()


_clean_once = functools.cache(remove_abandoned_files)  # listing at each write would be quadratic


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, "utf-8", "backslashreplace")  # a file name can hold any bytes


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    """Write a table in which a spreadsheet takes no text for a formula, and reads any script."""

    def cell(value: Any) -> Any:
        is_formula = isinstance(value, str) and value.lstrip().startswith(tuple("=+-@"))
        return f"'{value}" if is_formula else value

    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows([header, *([cell(row.get(name)) for name in header] for row in rows)])
    write_text(path, "\ufeff" * (not text.getvalue().isascii()) + text.getvalue())


def digest(path: str | Path) -> str:
    """Identify a file by its content."""
    checksum = hashlib.sha256()
    with Path(path).open("rb") as file:
        while block := file.read(2**20):
            checksum.update(block)
    return checksum.hexdigest()


def require_free(*paths: Path, overwrite: bool) -> None:
    """Raise ``FileExistsError`` before any work is done, rather than replace a file unasked."""
    for path in paths:
        if path.exists() and not overwrite:
            raise FileExistsError(f"{path} exists. Choose another --out, or add --overwrite.")
        if file := next(filter(Path.is_file, path.parents), None):
            raise NotADirectoryError(f"{file} is a file. Choose another --out.")
