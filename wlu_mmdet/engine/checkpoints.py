"""The checkpoints in a work folder, which all belong to one run."""

import re
from pathlib import Path

from .safe_loading import load_file

REPLACED = "replaced"  # the sub-folder for the checkpoints of earlier runs
_POINTER = "last_checkpoint"


def latest_checkpoint(work_dir: Path) -> str | None:
    """Find the checkpoint with the most training steps.

    Time stamps are ignored, because copying changes them. MMEngine's ``last_checkpoint`` file is a
    last resort: a kill can leave it empty or one save behind, and in a copied folder it still names
    the original.

    Returns:
        A path or a URL, or None if the run has saved nothing.
    """
    by_kind = {_kind(file): file for file in sorted(_checkpoints(work_dir), key=_number)}
    if len(by_kind) > 1:  # numbers of epochs and of iterations cannot be compared
        return str(max(by_kind.values(), key=lambda file: load_file(file)["meta"]["iter"]))
    if by_kind:
        return str(*by_kind.values())
    named = _named_last(work_dir)  # the hook's `out_dir` may be another folder
    return named if "://" in named or Path(named).is_file() else None


def set_aside(work_dir: Path, after: Path | None = None) -> list[Path]:
    """Move checkpoints into the sub-folder ``REPLACED``, so that no later run resumes from them.

    Args:
        after: Move only the checkpoints that follow this one. By default, move all.

    Returns:
        The files that were moved, by their old paths.
    """
    files = _checkpoints(work_dir)
    if after:
        files = {f for f in files if _kind(f) == _kind(after) and _number(f) > _number(after)}
    else:
        files |= set(work_dir.glob("best_*.pth"))
        (work_dir / _POINTER).unlink(missing_ok=True)
    for file in files:
        (work_dir / REPLACED).mkdir(exist_ok=True)
        file.replace(work_dir / REPLACED / file.name)
    return sorted(files)


def _checkpoints(work_dir: Path) -> set[Path]:
    """List the numbered checkpoints, with the usual names or the config's ``filename_tmpl``."""
    kinds = {"epoch_#.pth", "iter_#.pth", _kind(Path(_named_last(work_dir)))}
    return {file for file in work_dir.glob("*") if _kind(file) in kinds}


def _named_last(work_dir: Path) -> str:
    pointer = work_dir / _POINTER
    return pointer.read_text().strip() if pointer.exists() else ""


def _kind(file: Path) -> str:
    return re.sub(r"\d+(?=\D*$)", "#", file.name)


def _number(file: Path) -> int:
    return int(re.findall(r"\d+", f"0 {file.name}")[-1])
