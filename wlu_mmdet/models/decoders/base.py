"""The interface through which ``WLUDetector`` decodes a head's outputs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...postprocess import BoxTable, ImageSizes, PostProcessor

_DECODERS: dict[type, type["Decoder"]] = {}


class Decoder:
    """Base class of decoders. Implement ``candidates``, and register with :func:`decodes`."""

    # The uncertainty columns of `BoxTable` that the head predicts.
    columns: frozenset[str] = frozenset()
    # The steps of `PostProcessor` to leave out, so that plain NMS gives the stock result.
    skip: frozenset[str] = frozenset()

    def __init__(self, head: Any) -> None:
        self.head = head

    @staticmethod
    def accepts(head: Any) -> bool:
        """Return whether this decoder supports the settings of ``head``."""
        return True

    def candidates(self, outputs: tuple, sizes: ImageSizes, test_cfg: PostProcessor) -> BoxTable:
        """Decode the boxes that the stock head would pass to non-maximum suppression.

        Args:
            outputs: The result of the head's ``forward``.
            sizes: The sizes of the images in the batch.
            test_cfg: Gives the thresholds, such as ``score_thr``.

        Returns:
            The candidates of the batch in float32 input pixels, with ``cells`` and ``origins``.
        """
        raise NotImplementedError

    def priors(self, maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the (A, 4) anchors or (A, 2) points of all levels, and their (A, 1) strides."""
        grids = tuple(tuple(level.shape[-2:]) for level in maps)
        return _priors(self.head.prior_generator, grids, maps[0].device)


@functools.lru_cache(maxsize=32)
def _priors(generator: Any, grids: tuple, device: torch.device) -> tuple[Tensor, Tensor]:
    levels = generator.grid_priors(grids, device=device)
    strides = zip(levels, generator.strides, strict=True)
    return torch.cat(levels), torch.cat([torch.full_like(x[:, :1], s[0]) for x, s in strides])


def flattened(maps: Sequence[Tensor], width: int) -> Tensor:
    """Return one (B, anchors per cell * width, H, W) map per level as float32 (B, A, width)."""
    levels = [level.permute(0, 2, 3, 1).reshape(level.size(0), -1, width) for level in maps]
    return torch.cat(levels, dim=1).float()


def decodes(*heads: type) -> Callable[[type[Decoder]], type[Decoder]]:
    """Return a decorator that registers a decoder for these head classes, but not subclasses."""

    def register(decoder: type[Decoder]) -> type[Decoder]:
        _DECODERS.update(dict.fromkeys(heads, decoder))
        return decoder

    return register


def decoder_for(head: nn.Module | None) -> Decoder | None:
    """Return a decoder for ``head``, or None if no registered decoder supports it.

    A subclass of a registered head gets None, because it may decode differently.
    """
    decoder_class = _DECODERS.get(type(head))
    return decoder_class(head) if decoder_class and decoder_class.accepts(head) else None
