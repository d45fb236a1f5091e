"""``wlu init``: from a user's own labels to a config."""

from .command import init
from .start import open_start

__all__ = ["init", "open_start"]
