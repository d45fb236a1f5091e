"""What ``WLUDetector`` needs to know about a head."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from mmdet.structures import SampleList
from torch import Tensor, nn

from ...postprocess import Fields, Frames

_DECODERS: dict[type, type["Decoder"]] = {}


class Decoder:
    """Subclasses give ``candidates``, and are registered with :func:`decodes`."""

    # The uncertainty that the head predicts by itself.
    fields: frozenset[str] = frozenset()
    # Keys of `test_cfg` to change for post-processing, so that plain NMS gives the stock result.
    overrides: ClassVar[dict[str, Any]] = {}

    def __init__(self, head: Any) -> None:
        self.head = head

    def candidates(self, outputs: tuple, frames: Frames, test_cfg: Mapping[str, Any]) -> Fields:
        """Decode what the stock head would suppress, for a whole batch.

        Returns:
            ``images``, float32 ``bboxes`` in input pixels, ``scores``, ``labels``, and the index
            (``cells``, numbered through the levels) and centre (``origins``) of each one's cell.
        """
        raise NotImplementedError

    def loss(self, features: Sequence[Tensor], samples: SampleList) -> dict:
        return self.head.loss(features, samples)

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


def decoder_for(head: nn.Module) -> Decoder:
    """Raise ``TypeError`` for any other head, even a subclass: it may decode differently."""
    if type(head) not in _DECODERS:
        supported = ", ".join(sorted(kind.__name__ for kind in _DECODERS))
        raise TypeError(f"WLUDetector supports {supported}, not {type(head).__name__}.")
    return _DECODERS[type(head)](head)
