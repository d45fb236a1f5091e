"""Checksums of the files that ``wlu predict`` wrote, which tell them from a user's corrections."""

import json
from collections.abc import Iterable
from pathlib import Path

from ...core.files import digest

CHECKSUMS = ".checksums.jsonl"


def record_checksums(out: Path, names: Iterable[str]) -> None:
    """Note the present content of files, which are given by their paths within ``out``."""
    if lines := [json.dumps([name, digest(out / name)]) + "\n" for name in names]:
        with (out / CHECKSUMS).open("a") as file:
            file.writelines(lines)


def require_unchanged(out: Path, labels: Iterable[Path] = ()) -> None:
    """Raise ``FileExistsError`` if a file in ``out`` has changed since it was written.

    Args:
        labels: Label files that are about to be replaced. One without a checksum may hold a
            user's work, so it counts as changed.
    """
    text = (out / CHECKSUMS).read_text() if (out / CHECKSUMS).exists() else ""
    whole_lines = text.split("\n")[:-1]  # a kill can cut the last line short
    known = {out / name: checksum for name, checksum in map(json.loads, whole_lines)}
    files = sorted(filter(Path.is_file, {*known, *labels}))
    if changed := [file for file in files if known.get(file) != digest(file)]:
        raise FileExistsError(
            f"{len(changed)} file(s) in {out}, such as {changed[0]}, have changed since they were "
            "written, or are not known to be ours. Nothing was replaced. Choose another --out, or "
            "move them away."
        )
