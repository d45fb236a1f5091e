"""``evaluate``: check a detector on labelled images, and the labels with the detector."""

from .command import evaluate

__all__ = ["evaluate"]
