"""``wlu benchmark``: our time and memory beside stock MMDetection's."""

from .command import benchmark

__all__ = ["benchmark"]
