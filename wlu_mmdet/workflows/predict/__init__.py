"""``wlu predict``: detections and pictures for images, folders and video."""

from .command import predict

__all__ = ["predict"]
