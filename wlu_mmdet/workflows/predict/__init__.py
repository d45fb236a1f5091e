"""``wlu predict``: detect objects in images, folders and videos."""

from .command import predict
from .inputs import is_long_job

__all__ = ["is_long_job", "predict"]
