"""Run MMDetection's shipped scripts, with no copy of them."""

import runpy
import sys
from pathlib import Path

import mmdet

from ..data.labels import LabelError
from .hooks import ClassCountError
from .runner import WLURunner


def run_mmdet_script(name: str) -> None:
    """Run a script of ``tools/``, with ``WLURunner`` for configs that name no ``runner_type``."""
    main = runpy.run_path(str(Path(mmdet.__file__).parent / ".mim" / "tools" / name))["main"]
    main.__globals__["Runner"] = WLURunner  # in this run's private copy of the script
    try:
        main()
    except (
        ClassCountError,
        FileExistsError,
        FloatingPointError,
        LabelError,
    ) as error:
        sys.exit(f"Error: {error}")  # their messages say it all
