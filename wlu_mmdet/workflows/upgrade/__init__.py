"""``wlu upgrade``: give a trained detector tighter boxes and intervals, without training it."""

from .command import upgrade

__all__ = ["upgrade"]
