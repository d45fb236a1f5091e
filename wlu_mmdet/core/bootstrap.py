"""Confidence intervals from resampling scenes.

A resample only changes how often each image counts. So boxes are matched once, and all resamples
are scored together as weights.
"""

from typing import Any

import numpy as np
from scipy.special import ndtri, stdtrit

from .scenes import MIN_SCENES, Scenes, effective_count

_MIN_VALUES = 20  # a mean of fewer gets no interval


class Bootstrap:
    """Seeded resamples of the scenes.

    Attributes:
        weights: (1 + resamples, images) how often each image counts. The first row is all ones.
    """

    def __init__(self, scenes: Scenes, resamples: int = 500) -> None:
        shares = np.full(scenes.total, 1 / scenes.total)
        drawn = np.random.default_rng(0).multinomial(scenes.total, shares, resamples)
        self.scenes, self.weights = scenes, np.vstack([np.ones(scenes.total), drawn])[:, scenes.ids]

    def estimate(
        self, values: np.ndarray, images: Any, limits: tuple[float, float] = (-np.inf, np.inf)
    ) -> dict[str, float]:
        """Return a statistic's ``value``, its 95% interval, and its ``standard_error``.

        The interval, ``low`` to ``high``, is the value ± 1.96 standard errors. Those are enlarged
        where scenes are few, and are NaN where they are too few.

        Args:
            values: The statistic under each row of ``weights``.
            images: The image of each box or object that the statistic rests on.
            limits: The least and the greatest value that the statistic can have.
        """
        resampled = values[1:][np.isfinite(values[1:])]
        error = resampled.std() * inflation(self.scenes.sizes(images)) if len(resampled) else np.nan
        value, margin = float(values[0]), float(ndtri(0.975) * error)
        low, high = np.clip([value - margin, value + margin], *limits).tolist()
        return dict(value=value, low=low, high=high, standard_error=float(error))

    def mean(self, values: np.ndarray, images: np.ndarray, limits: tuple[float, float]) -> dict:
        """Return :meth:`estimate` of the mean of (N,) values, which are from these images."""
        columns = (np.bincount(images, each, self.weights.shape[1]) for each in (values, None))
        sums, counts = (self.weights @ column for column in columns)
        means = sums / np.where(counts > 0, counts, np.nan)
        return self.estimate(means, images if len(images) >= _MIN_VALUES else [], limits)


def inflation(sizes: np.ndarray) -> float:
    """Return the factor for a standard error that comes from few scenes, of these sizes.

    It is Bessel's correction, times Student's 95% interval over the normal one.

    >>> round(inflation(np.ones(5)), 2), round(inflation(np.ones(500)), 2), inflation(np.ones(3))
    (1.58, 1.0, nan)
    """
    if np.count_nonzero(sizes) < MIN_SCENES:
        return np.nan
    count = max(effective_count(sizes), MIN_SCENES)
    return float((count / (count - 1)) ** 0.5 * stdtrit(count - 1, 0.975) / ndtri(0.975))


def prediction_inflation(sizes: np.ndarray) -> float:
    """Return the factor for a bound that other scenes must keep to, and not only their mean.

    With few scenes, those that a user checks on are few too, and the rare bad one is unseen. On
    street videos, bounds needed :func:`inflation` twice to hold nine times in ten.
    """
    return inflation(sizes) ** 2


def ratio_error(parts: np.ndarray, wholes: np.ndarray) -> np.ndarray:
    """Return the standard error of sum(parts) / sum(wholes), given (scenes, ...) sums of each."""
    totals = wholes.sum(axis=0).clip(min=1e-9)
    return np.linalg.norm(parts - wholes * parts.sum(axis=0) / totals, axis=0) / totals
