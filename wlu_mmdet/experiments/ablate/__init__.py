"""``wlu ablate``: measure how much each part of the method contributes."""

from .command import ablate

__all__ = ["ablate"]
