"""``wlu benchmark``: compare time and memory with stock MMDetection."""

from .command import benchmark

__all__ = ["benchmark"]
