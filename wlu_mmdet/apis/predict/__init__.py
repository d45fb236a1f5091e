"""``wlu predict``: detect objects in images, folders and videos."""

from .command import predict

__all__ = ["predict"]
