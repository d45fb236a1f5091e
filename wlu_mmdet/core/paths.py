"""Where the shipped configs and tools are."""

import shlex
import sys
from pathlib import Path

SHIPPED = Path(__file__).parents[1] / ".mim"


def config(name: str) -> str:
    """Return the path of a shipped config, given its base name with or without ``.py``.

    Another project's config inherits one of ours with::

        _base_ = __import__("wlu_mmdet").config("yolo_wlu_d53_416.py")
    """
    paths = {path.stem: path for path in (SHIPPED / "configs").rglob("*.py")}
    stem = name.removesuffix(".py")
    if stem not in paths:
        known = ", ".join(sorted(paths))
        raise FileNotFoundError(f"No shipped config is named {name!r}. There are: {known}.")
    return str(paths[stem].resolve())


def install_advice() -> str:
    """Return a sentence with the command that installs or mends mmcv and MMDetection."""
    command = shlex.join([sys.executable, str((SHIPPED / "tools" / "install_mmcv.py").resolve())])
    return f"To install what fits this machine and its torch, run: {command}"
