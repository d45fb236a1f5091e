"""Write files atomically: completely or not at all."""

import contextlib
import csv
import functools
import hashlib
import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock, Timeout


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to ``path`` if the block raises no exception."""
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


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out of a folder, or raise ``FileExistsError`` if one is writing into it."""
    require_free(folder / ".lock", overwrite=True)
    try:
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise FileExistsError(f"Another run writes into {folder}. Choose another --out.") from None
    with lock:
        yield


def remove_abandoned_files(folder: Path) -> None:
    """Remove the temporary files that :func:`replacing` left behind in killed processes."""
    for file in folder.glob(".partial-*"):
        owner = re.fullmatch(r"\.partial-(\d{1,9})(\.\w+)?", file.name)
        # In a container, each run may have the same process id as the previous run.
        if owner and (int(owner[1]) == os.getpid() or not psutil.pid_exists(int(owner[1]))):
            with contextlib.suppress(OSError):  # another user's, or just removed
                file.unlink()


_clean_once = functools.cache(remove_abandoned_files)  # once per folder, not once per write


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically."""
    with replacing(path) as scratch:
        scratch.write_text(text, "utf-8", "backslashreplace")  # a file name can hold any bytes


def as_json(content: Any) -> Any:
    """Return plain data with None for NaN, which JSON lacks."""
    return json.loads(json.dumps(content), parse_constant=lambda _: None)


def write_json(path: Path, content: Any) -> Any:
    """Write :func:`as_json` of the content atomically, and return that."""
    write_text(path, json.dumps(content := as_json(content), indent=1, ensure_ascii=False))
    return content


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    """Write a CSV file for spreadsheets: formulas are escaped, and non-ASCII text gets a BOM."""

    def cell(value: Any) -> Any:
        is_formula = isinstance(value, str) and value.lstrip().startswith(tuple("=+-@"))
        return f"'{value}" if is_formula else value

    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows([header, *([cell(row.get(name)) for name in header] for row in rows)])
    write_text(path, "\ufeff" * (not text.getvalue().isascii()) + text.getvalue())


def digest(path: str | Path) -> str:
    """Return the hexadecimal SHA-256 of a file's content."""
    checksum = hashlib.sha256()
    with Path(path).open("rb") as file:
        while block := file.read(2**20):
            checksum.update(block)
    return checksum.hexdigest()


def require_free(*paths: Path, overwrite: bool) -> None:
    """Raise an error if a path exists and ``overwrite`` is false, or if a parent is a file."""
    for path in paths:
        if path.exists() and not overwrite:
            raise FileExistsError(f"{path} exists. Choose another --out, or add --overwrite.")
        if file := next(filter(Path.is_file, path.parents), None):
            raise NotADirectoryError(f"{file} is a file. Choose another --out.")
