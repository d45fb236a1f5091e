"""``wlu export``: one ONNX graph from images to final detections."""

from .command import export

__all__ = ["export"]
