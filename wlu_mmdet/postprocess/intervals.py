"""Split-conformal intervals for the edges of final detections."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..ops import border_margins, edge_sizes
from .fields import Fields, Frames

CLUES, STD_CLUE = 8, 4  # how many `edge_clues` gives, and the place of the std among them


@dataclass(frozen=True)
class Coverage:
    """What ``test_cfg.intervals`` asks for.

    Args:
        level: The share of edges that lie in their intervals.
        joint: Make that the share of boxes whose four edges all do.
    """

    level: float = 0.9
    joint: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.level < 1:
            raise ValueError(f"The level must be between 0 and 1, such as 0.9, not {self.level}.")

    @property
    def boxes_needed(self) -> int:
        return math.ceil(round(self.level / (1 - self.level), 6))

    def rank(self, count: int) -> int:
        """Index the conformal quantile among ``count`` sorted errors.

        >>> Coverage(0.9).rank(99)
        89
        """
        if count < self.boxes_needed:
            raise ValueError(
                f"{self.level * 100:g}% intervals need {self.boxes_needed} detections that match "
                f"an object, but the calibration images give {count}. "
                "Label more images, or ask for a lower level."
            )
        return math.ceil(round((count + 1) * self.level, 6)) - 1


def edge_clues(found: Fields, frames: Frames) -> tuple[Tensor, Tensor]:
    """Return (N, 4, 8) clues to each edge's error, and the box's (N, 4) sizes across the edges.

    The clues are a constant; the logs of the size in input pixels, of the score and of the group's
    weight; the logs, relative to the size, of the edge's std, of its spread in the group and of its
    distance from the image's border; and its predicted shift outwards. A clue that the model or the
    suppression does not give is constant. None depends on the original image's resolution.
    """
    boxes, images = found["bboxes"], found["images"]
    scales, limits = frames.scales.index_select(0, images), frames.limits.index_select(0, images)
    sizes = edge_sizes(boxes)
    zeros = torch.zeros_like(sizes)
    stds = found.get("group_edge_stds", found.get("edge_stds", sizes))
    margins = border_margins(boxes, limits).relu().minimum(sizes)
    lengths = torch.stack([stds, found.get("group_spreads", zeros), margins], dim=2)
    weights = found.get("group_weights", zeros + 1)
    amounts = torch.stack([sizes * scales, found["scores"][:, None] + zeros, weights], dim=2)
    logs = torch.cat([amounts + 1e-3, lengths / sizes[..., None] + 0.02], dim=2).log()
    shifts = outwards(found.get("group_shifts", found.get("shifts", zeros))) / sizes
    return torch.cat([zeros[..., None] + 1, logs, 10 * shifts[..., None]], dim=2), sizes


def outwards(moves: Tensor) -> Tensor:
    """Turn (N, 4, ...) moves of x1, y1, x2, y2 into moves away from the centre, or back."""
    return torch.cat([-moves[:, :2], moves[:, 2:]], dim=1)


@dataclass
class Calibration:
    """An interval reaches inwards and outwards from its edge, by a unit times a conformal factor.

    The two units are the box's size times a log-linear function of the edge's clues.
    """

    coefficients: Tensor  # (8, 2) for inwards and outwards
    errors: Tensor  # (n, 5) in units, each column sorted: of the four edges, and of the worst

    def factors(self, coverage: Coverage) -> Tensor:
        row = self.errors[coverage.rank(len(self.errors))]
        return row[4:].expand(4) if coverage.joint else row[:4]

    def units(self, found: Fields, frames: Frames) -> Tensor:
        """Return (N, 4, 2) signed units in pixels: towards each edge's low and its high."""
        clues, sizes = edge_clues(found, frames)
        coefficients = self.coefficients.to(clues.device)
        # A product of broadcast terms, which autocast leaves in float32.
        shares = (clues[..., None] * coefficients).sum(dim=2).exp()
        shares = torch.cat([shares[:, :2].flip(2), shares[:, 2:]], dim=1)
        return torch.cat([-shares[..., :1], shares[..., 1:]], dim=2) * sizes[..., None]

    def intervals(self, found: Fields, frames: Frames, factors: Tensor) -> Tensor:
        """Return (N, 4, 2) lows and highs. They end at the image's border, as labels do."""
        boxes, limits = found["bboxes"], frames.limits.index_select(0, found["images"])
        reaches = self.units(found, frames) * factors.to(boxes.device).unsqueeze(1)
        return (boxes[..., None] + reaches).relu().minimum(limits[..., None])
