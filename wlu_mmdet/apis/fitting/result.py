"""What a fit wrote, and what an upgrade gains on images that did not fit it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import trange

from ...core.calibration.calibrator import Calibrator
from ...core.labelled import LabelledBoxes
from ...core.precision import average_precision, resamples, with_interval
from ...core.quality import interval_quality
from ...core.table import BoxTable
from ...report.intervals import coverage_table
from ...report.tables import Table, interval, number

CROSS_VALIDATED = "Cross-validated on the calibration images"


@dataclass
class Comparison:
    """A detector before and after its upgrade. APs are out of 100.

    Attributes:
        title: Says on which images it was measured.
        before: ``mAP``, ``AP50`` and ``AP75``.
        after: Likewise.
        gains: For each of those, the ``value``, and the ``low`` and ``high`` of a 95% interval.
        intervals: The coverage and the width of the intervals, beside those of simpler methods.
        milliseconds: For one image, before and after. None for a results file.
    """

    title: str
    before: dict[str, float]
    after: dict[str, float]
    gains: dict[str, dict[str, float]]
    intervals: dict[str, Any]
    milliseconds: list[float] | None = None

    @classmethod
    def of(
        cls, title: str, before: LabelledBoxes, after: LabelledBoxes, calibrator: Calibrator
    ) -> "Comparison":
        """Measure two sets of detections on the same images, with a paired bootstrap."""

        def aps(matches: Any) -> dict[str, np.ndarray]:
            ap = 100 * average_precision(matches, resamples(len(before)))
            return dict(mAP=ap.mean(axis=1), AP50=ap[:, 0], AP75=ap[:, 5])

        old, new = aps(before.match()), aps(matches := after.match())
        return cls(
            title,
            before={name: float(values[0]) for name, values in old.items()},
            after={name: float(values[0]) for name, values in new.items()},
            gains={name: with_interval(new[name] - old[name]) for name in old},
            intervals=interval_quality(matches, calibrator.describe()),
        )

    def __str__(self) -> str:
        rows = [
            [
                name,
                *(number(each[name], ".2f") for each in (self.before, self.after)),
                interval(gain, "+.2f"),
            ]
            for name, gain in self.gains.items()
        ]
        if self.milliseconds:
            before, after = self.milliseconds
            rows.append(
                ["ms per image", f"{before:.2f}", f"{after:.2f}", f"{after / before - 1:+.1%}"]
            )
        accuracy = Table(self.title, ["", "Before", "After", "Gain (95% interval)"], rows)
        return f"{accuracy.markdown()}\n{coverage_table(self.intervals).markdown()}"


@dataclass
class FitResult:
    """The result of ``calibrate`` or ``upgrade``. Printing it gives the command's report."""

    files: list[Path]
    calibrator: Calibrator
    notes: list[str]
    comparison: Comparison | None = None

    def __str__(self) -> str:
        names = " and ".join(file.name for file in self.files)
        tables = [f"\n{self.comparison}"] if self.comparison else []
        return "\n".join([*self.notes, *tables, f"Wrote {names} into {self.files[0].parent}"])


def sample_images(count: int, at_most: int, source: Any) -> tuple[list[int], str]:
    """Return the sorted indices of a fixed random sample of images, and a note that says so."""
    if at_most < 1:
        raise ValueError(f"--max-images must be at least 1, not {at_most}.")
    rows = sorted(np.random.default_rng(0).permutation(count)[:at_most].tolist())
    sample = f"a sample of {len(rows):,} of the" if len(rows) < count else "the"
    return rows, f"Fitted on {sample} {count:,} images of {source}."


def cross_validate(count: int, fit_and_apply: Callable[..., BoxTable]) -> BoxTable:
    """Return each image's detections from a fit that did not see that image.

    Args:
        count: The number of images.
        fit_and_apply: Takes the indices of the images to fit on, and of the held-out images.
            Returns the detections of the held-out images, numbered from 0.
    """
    folds, parts = min(2 if count > 600 else 4, count), []
    for fold in trange(folds, desc="Cross-validating", leave=False, disable=None):
        held_out = np.arange(fold, count, folds)
        part = fit_and_apply(np.setdiff1d(np.arange(count), held_out), held_out)
        parts.append(part.replace(images=torch.from_numpy(held_out)[part.images]))
    return BoxTable.cat(parts)
