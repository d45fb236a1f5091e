"""``wlu`` as a function. Its arguments are defined outside the package; see there why."""

from wlu_mmdet_cli import main

__all__ = ["main"]
