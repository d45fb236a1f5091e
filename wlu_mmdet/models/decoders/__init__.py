"""Decoders turn a head's output maps into candidate boxes. Each family of heads has one."""

from . import dense, yolov3, yolox  # noqa: F401  (they register themselves)
from .base import Decoder, decoder_for, decodes
from .dense import DenseDecoder

__all__ = ["Decoder", "DenseDecoder", "decoder_for", "decodes"]
