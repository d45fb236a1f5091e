"""What a fit wrote, and what an upgrade gains on images that did not fit it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...core.bootstrap import Bootstrap
from ...core.calibration.calibrator import Calibrator
from ...core.files import write_json
from ...core.labelled import LabelledBoxes
from ...core.precision import average_precision
from ...core.quality import interval_quality
from ...core.scenes import MIN_SCENES
from ...report.intervals import coverage_table
from ...report.tables import Table, interval, number

SUMMARY = "fit.json"
CROSS_VALIDATED = "Cross-validated on the calibration scenes"


@dataclass
class Comparison:
    """A detector before and after its upgrade. APs are out of 100.

    Attributes:
        title: Says on which images it was measured.
        before: ``mAP``, ``AP50`` and ``AP75``.
        after: Likewise.
        gains: For each of those, the ``value``, and the ``low`` and ``high`` of a 95% interval.
            Empty if the scenes are too few to tell.
        intervals: The coverage and the width of the intervals, beside those of simpler methods.
            Only for validation images.
        milliseconds: For one image, before and after. None for a results file.
    """

    title: str
    before: dict[str, float]
    after: dict[str, float]
    gains: dict[str, dict[str, float]]
    intervals: dict[str, Any] | None = None
    milliseconds: list[float] | None = None

    @classmethod
    def of(
        cls, title: str, before: LabelledBoxes, after: LabelledBoxes, calibrator: Calibrator
    ) -> "Comparison":
        """Measure two sets of detections on the same images, with a paired bootstrap."""
        bootstrap, matches = Bootstrap(before.scenes, 200), after.match()

        def aps(matches: Any) -> dict[str, np.ndarray]:
            ap = 100 * average_precision(matches, bootstrap.weights)
            return dict(mAP=ap.mean(axis=1), AP50=ap[:, 0], AP75=ap[:, 5])

        old, new = aps(before.match()), aps(matches)
        gains = {k: bootstrap.estimate(new[k] - old[k], matches.object_images) for k in old}
        # The scenes that chose the steps overrate them, by up to as much as new scenes differ.
        for gain in gains.values() if title == CROSS_VALIDATED else ():
            margin = 2**0.5 * (gain["high"] - gain["value"])
            gain.update(low=gain["value"] - margin, high=gain["value"] + margin)
        has_intervals = after.boxes.edge_intervals is not None
        return cls(
            title,
            before={name: float(values[0]) for name, values in old.items()},
            after={name: float(values[0]) for name, values in new.items()},
            gains={name: gain for name, gain in gains.items() if np.isfinite(gain["low"])},
            intervals=interval_quality(matches, calibrator.describe()) if has_intervals else None,
        )

    def __str__(self) -> str:
        if not self.gains:
            return f"The gain is not stated, as that needs objects in {MIN_SCENES} scenes.\n"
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
        tables = [accuracy, *([coverage_table(self.intervals)] if self.intervals else [])]
        return "\n".join(table.markdown() for table in tables)


@dataclass
class FitResult:
    """The result of ``calibrate`` or ``upgrade``. Printing it gives the command's report."""

    files: list[Path]
    calibrator: Calibrator
    notes: list[str]
    comparison: Comparison | None = None

    def with_summary(self) -> "FitResult":
        """Write what to expect on new scenes into ``fit.json``, beside the other files."""
        gain = self.comparison.gains.get("mAP") if self.comparison else None
        assert self.calibrator.held_out
        scenes = self.calibrator.held_out.scenes
        summary = dict(
            **vars(self.calibrator.coverage),
            images=len(scenes.ids),
            scenes=scenes.total,
            coverage_range=self.calibrator.coverage_range,
            gain=gain and gain["value"],
            gain_range=gain and [gain["low"], gain["high"]],
            notes=self.notes,
        )
        write_json(file := self.files[0].with_name(SUMMARY), summary)
        self.files.append(file)
        return self

    def __str__(self) -> str:
        names = ", ".join(file.name for file in self.files)
        tables = [f"\n{self.comparison}"] if self.comparison else []
        return "\n".join([*self.notes, *tables, f"Wrote {names} into {self.files[0].parent}"])


def sample_images(count: int, at_most: int, source: Any) -> tuple[list[int], str]:
    """Return the sorted indices of a fixed random sample of images, and a note that says so."""
    if at_most < 1:
        raise ValueError(f"--max-images must be at least 1, not {at_most}.")
    rows = sorted(np.random.default_rng(0).permutation(count)[:at_most].tolist())
    sample = f"a sample of {len(rows):,} of the" if len(rows) < count else "the"
    return rows, f"Fitted on {sample} {count:,} images of {source}."
