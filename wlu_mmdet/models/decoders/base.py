"""What ``WLUDetector`` needs to know about a head."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...postprocess import BoxTable, ImageSizes, PostProcessor

_DECODERS: dict[type, type["Decoder"]] = {}


class Decoder:
    """Subclasses give ``candidates``, and are registered with :func:`decodes`."""

    # The uncertainty that the head predicts by itself.
    columns: frozenset[str] = frozenset()
    # The steps of `PostProcessor` to leave out, so that plain NMS gives the stock result.
    skip: frozenset[str] = frozenset()

    def __init__(self, head: Any) -> None:
        self.head = head

    @staticmethod
    def accepts(head: Any) -> bool:
        return True

    def candidates(self, outputs: tuple, sizes: ImageSizes, test_cfg: PostProcessor) -> BoxTable:
        """Decode what the stock head would suppress, in float32 input pixels, with its cells."""
        raise NotImplementedError

    def priors(self, maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the anchors or points of all levels, and their (A, 1) strides."""
        grids = tuple(tuple(level.shape[-2:]) for level in maps)
        return _priors(self.head.prior_generator, grids, maps[0].device)


@functools.lru_cache(maxsize=32)
def _priors(generator: Any, grids: tuple, device: torch.device) -> tuple[Tensor, Tensor]:
    levels = generator.grid_priors(grids, device=device)
    strides = zip(levels, generator.strides, strict=True)
    return torch.cat(levels), torch.cat([torch.full_like(x[:, :1], s[0]) for x, s in strides])


def flattened(maps: Sequence[Tensor], width: int) -> Tensor:
    """(B, shapes * width, H, W) for each level -> float32 (B, A, width)."""
    levels = [level.permute(0, 2, 3, 1).reshape(level.size(0), -1, width) for level in maps]
    return torch.cat(levels, dim=1).float()


def decodes(*heads: type) -> Callable[[type[Decoder]], type[Decoder]]:
    """Register a decoder for exactly these classes of head."""

    def register(decoder: type[Decoder]) -> type[Decoder]:
        _DECODERS.update(dict.fromkeys(heads, decoder))
        return decoder

    return register


def decoder_for(head: nn.Module | None) -> Decoder | None:
    """Return none for a head without one, even for a subclass: it may decode differently."""
    kind = _DECODERS.get(type(head))
    return kind(head) if kind and kind.accepts(head) else None
