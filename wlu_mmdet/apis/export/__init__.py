"""``wlu export``: write one ONNX graph from images to detections."""

from .command import export

__all__ = ["export"]
