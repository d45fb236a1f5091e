"""The coverage that intervals should have, and the conformal quantile that gives it."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Coverage:
    """A requested coverage, as in ``test_cfg.intervals``.

    Args:
        level: The share of ground-truth edges that should lie inside their intervals.
        joint: Make the level hold for all four edges of a box at once.
    """

    level: float = 0.9
    joint: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.level < 1:
            raise ValueError(f"The level must be between 0 and 1, such as 0.9, not {self.level}.")

    @property
    def boxes_needed(self) -> int:
        """The fewest true positives from which this level can be calibrated."""
        return math.ceil(round(self.level / (1 - self.level), 6))

    def rank(self, count: int, samples: int | None = None) -> int:
        """Return the index of the conformal quantile among sorted residuals.

        The usual rank is ceil((n + 1) * level). The boxes of one scene are not independent, so for
        n boxes that count as m samples the rank is ceil((n + n / m) * level).

        Args:
            count: The number of residuals, n.
            samples: How many independent samples they count as, m. By default, n.

        >>> Coverage(0.9).rank(99)
        89
        >>> Coverage(0.9).rank(100, samples=25)
        93
        """
        if count < self.boxes_needed:
            raise ValueError(
                f"{self.level * 100:g}% intervals need {self.boxes_needed} detections that match "
                f"an object, but the calibration images give {count}. "
                "Label more images, or ask for a lower level."
            )
        return (
            min(math.ceil(round((count + count / (samples or count)) * self.level, 6)), count) - 1
        )
