"""``wlu upgrade``: give a trained detector tighter boxes and intervals, without training it."""

from .command import MAX_IMAGES, upgrade

__all__ = ["MAX_IMAGES", "upgrade"]
