"""The counts and the drift check of a whole run, from a few numbers for each image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.calibration.calibrator import Calibrator, required
from ...core.calibration.drift import MIN_IMAGES, image_figures
from ...core.scenes import LAYOUT, THUMBNAIL, Appearance, Scenes, find_scenes, relative_names
from ...core.table import BoxTable, ImageSizes

# An image's row has its layout, its thumbnail, its figures for drift, and its estimates.
_LOOKS = LAYOUT * 4 + THUMBNAIL**2


@dataclass
class Tally:
    """Counts objects and looks for drift, for a calibrator that has the data for both."""

    calibrator: Calibrator
    classes: Sequence[str]

    def of_images(
        self, detections: BoxTable, sizes: ImageSizes, thumbnails: Any = None
    ) -> list[dict[str, Any]]:
        """Return each image's ``counts`` and ``tally`` row, given its unfiltered detections."""
        counter, level = required(self.calibrator.counter), self.calibrator.coverage.level
        counts = counter.of_images(detections, sizes, level)
        likely = detections[detections.probabilities > 0.5].numpy()
        layouts = Appearance.of(likely, sizes.limits).layouts.reshape(len(counts), -1)
        if thumbnails is None:
            thumbnails = np.full((len(counts), THUMBNAIL**2), np.nan)
        rows = np.hstack([layouts, thumbnails, image_figures(detections, sizes), counts[..., 0]])
        return [
            dict(counts=counter.named(each, self.classes), tally=row)
            for each, row in zip(counts, rows.astype(np.float32), strict=True)
        ]

    def of_run(self, rows: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """Return ``counts``, and ``drift`` for enough images, given the flat rows of each file."""
        counter, reference = required(self.calibrator.counter), required(self.calibrator.reference)
        figure_count = reference.figures.shape[1]
        width = _LOOKS + figure_count + len(counter.weights)
        by_file = [each.reshape(-1, width) for each in rows.values()]

        # A video is one scene, which its first frame stands for.
        layouts, thumbnails = np.hsplit(
            np.stack([each[0, :_LOOKS] for each in by_file]), [LAYOUT * 4]
        )
        appearance = Appearance(layouts.reshape(-1, LAYOUT, 4), thumbnails)
        of_files = find_scenes(relative_names([*rows]), appearance)
        scenes = Scenes(of_files.ids.repeat([len(each) for each in by_file]))

        measured = np.vstack([each[:, _LOOKS:] for each in by_file])
        figures, estimates = np.hsplit(measured, [figure_count])
        totals = counter.of_run(estimates.sum(0, float), scenes, self.calibrator.coverage.level)
        summary: dict[str, Any] = dict(counts=counter.named(totals, self.classes))
        if len(figures) >= MIN_IMAGES:
            summary["drift"] = reference.compare(figures, scenes)
        return summary
