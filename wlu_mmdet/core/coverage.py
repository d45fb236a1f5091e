"""The coverage that intervals are to have."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

_OTHER_LEVELS = (0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)  # for reliability plots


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

    def rank(self, count: int, images: int | None = None) -> int:
        """Index the conformal quantile among ``count`` sorted errors.

        The usual rule allows for one more error that is worse than all. Boxes of one image are not
        independent, so given the number of ``images``, this allows for one more such image.

        >>> Coverage(0.9).rank(99)
        89
        >>> Coverage(0.9).rank(100, images=25)
        93
        """
        if count < self.boxes_needed:
            raise ValueError(
                f"{self.level * 100:g}% intervals need {self.boxes_needed} detections that match "
                f"an object, but the calibration images give {count}. "
                "Label more images, or ask for a lower level."
            )
        return min(math.ceil(round((count + count / (images or count)) * self.level, 6)), count) - 1


def relative_widths(
    coverage: Coverage, boxes: int, factors: Callable[[Coverage], Tensor]
) -> dict[str, Any]:
    """Give the ``level``, ``joint``, and the intervals' ``relative_widths`` at other levels."""
    own, levels = factors(coverage), sorted({*_OTHER_LEVELS, coverage.level})
    others = [Coverage(level, coverage.joint) for level in levels]
    widths = [(o.level, (factors(o) / own).tolist()) for o in others if o.boxes_needed <= boxes]
    return dict(vars(coverage), relative_widths=widths)
