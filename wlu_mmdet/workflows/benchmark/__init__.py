"""``wlu benchmark``: our time and memory beside stock MMDetection's."""

from .command import PARTS, benchmark

__all__ = ["PARTS", "benchmark"]
