"""The coverage that intervals are to have."""

import math
from dataclasses import dataclass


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
