"""Test, without labels, whether the detections on new images are like the calibration's."""

from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import chdtrc, ndtr, ndtri
from torch import Tensor

from ..boxes import box_area, edge_sizes
from ..scenes import Scenes, effective_count
from ..table import BoxTable, ImageSizes

MIN_IMAGES = 50
_FALSE_ALARMS = 0.04  # under the 5% that is promised, as the distributions are approximate
# The figures of an image, in the order of the stored format, with the words for less and for more.
_FIGURES = dict(
    objects=("fewer objects", "more objects"),
    best_probability=("lower best probability", "higher best probability"),
    mean_probability=("lower probabilities", "higher probabilities"),
    interval_width=("narrower intervals", "wider intervals"),
    box_size=("smaller boxes", "larger boxes"),
)
# A detector that fails finds fewer objects, is less sure of the best one, and loses small ones.
_FAILING = np.array([-1, -1, 0, 0, 1])


def image_figures(detections: BoxTable, sizes: ImageSizes) -> np.ndarray:
    """Return the (images, 5) figures. Means are weighted by probability, and 0 without boxes."""
    table, count = detections.numpy(), len(sizes.scales)
    p, best = table.probabilities, np.zeros(count)
    np.maximum.at(best, table.images, p)
    widths = np.diff(table.edge_intervals)[..., 0] / (edge_sizes(table.bboxes) + 1e-3)
    sides = np.sqrt(box_area(table.bboxes / sizes.limits.numpy()[table.images]))
    objects, *sums = (
        np.bincount(table.images, p * x, count) for x in (1, p, widths.mean(1), sides)
    )
    means = [each / (objects + 1e-9) for each in sums]
    return np.column_stack([objects, best, *means])


class Reference(NamedTuple):
    """The calibration images, as new ones are compared with them."""

    figures: Tensor  # (images, 5)
    scenes: Tensor  # the effective number of their scenes

    @classmethod
    def of(cls, detections: BoxTable, sizes: ImageSizes, scenes: Scenes) -> "Reference":
        """Describe the calibrated detections on the calibration images."""
        figures = torch.from_numpy(image_figures(detections, sizes)).float()
        return cls(figures, torch.tensor(effective_count(np.bincount(scenes.ids))))

    def compare(self, figures: np.ndarray, scenes: Scenes) -> dict[str, Any]:
        """Test the normal scores of the figures' ranks, for a failing detector or any other change.

        The first test is one-sided, and the second is Hotelling's. A scene counts as one image,
        since its mean varies no more than an image does.

        Returns:
            Whether drift is ``detected``; the ``p_value``; the number of ``scenes``; the relative
            change of each figure that ``moved``, the clearest first; and a ``message``.
        """
        known, figures = self.figures.numpy(), figures.astype(np.float32)
        count = float(self.scenes)
        limit = -ndtri(0.5 / (count + 1))  # few scenes cannot show that a figure is extreme
        old, new = (_normal_scores(known, each).clip(-limit, limit) for each in (known, figures))
        variance = 1 / count + 1 / effective_count(np.bincount(scenes.ids))
        shifts = (new.mean(axis=0) - old.mean(axis=0)) / variance**0.5
        # Few scenes make figures look related that are not, and a figure may be constant.
        covariance = np.cov(old.T) + (0.02 + 4 / count) * np.eye(len(_FIGURES))
        of_failing = ndtr(-shifts @ _FAILING / (_FAILING @ covariance @ _FAILING) ** 0.5)
        of_any = chdtrc(len(_FIGURES), shifts @ np.linalg.solve(covariance, shifts))
        p_value = float(min(of_failing / 0.7, of_any / 0.3, 1))  # Bonferroni's, with weights
        changes = figures.mean(axis=0) / (known.mean(axis=0) + 1e-9) - 1
        order, detected = np.argsort(-np.abs(shifts)), p_value < _FALSE_ALARMS
        clear = [i for i in order if i == order[0] or abs(shifts[i]) > 2] if detected else []
        moved = {list(_FIGURES)[i]: round(float(changes[i]), 3) for i in clear}
        if detected:
            words = [f"{abs(x):.0%} {_FIGURES[name][x > 0]}" for name, x in [*moved.items()][:2]]
            advice = "label some of these images and run wlu evaluate"
            message = f"Drift: {' and '.join(words)} than in calibration; {advice}."
        else:
            few = ", but with so few scenes only a large one would show" * (variance > 0.1)
            message = f"No drift from the calibration images was found{few}."
        return dict(
            detected=detected, p_value=p_value, scenes=scenes.total, moved=moved, message=message
        )


def _normal_scores(known: np.ndarray, figures: np.ndarray) -> np.ndarray:
    """Replace each figure by the normal quantile of its rank among the ``known`` ones."""
    ranks = [
        (column.searchsorted(values) + column.searchsorted(values, "right") + 1) / 2
        for column, values in zip(np.sort(known, axis=0).T, figures.T, strict=True)
    ]
    return ndtri(np.column_stack(ranks) / (len(known) + 1))
