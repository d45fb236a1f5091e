"""``wlu ablate``: measure what each part of the method is worth."""

from .command import ablate

__all__ = ["ablate"]
