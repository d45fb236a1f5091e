"""``wlu init``: write a training config for a user's dataset."""

from .command import init
from .start import open_start

__all__ = ["init", "open_start"]
