"""``wlu init``: from a user's own labels to a config."""

from .command import init

__all__ = ["init"]
