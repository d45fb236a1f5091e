"""What an upgrade gained on the validation data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...calibration.linear import Calibration
from ...evaluation.precision import average_precision, resamples, with_interval
from ...fitting.outputs import Outputs
from ...report.intervals import coverage_table
from ...report.tables import Table, interval, number


@dataclass
class UpgradeResult:
    """What was done, and what it gave on the validation data. APs are out of 100."""

    notes: list[str]
    before: dict[str, float]
    after: dict[str, float]
    gains: dict[str, dict[str, float]]
    milliseconds: list[float]  # for one image, before and after
    intervals: dict[str, Any]

    def __str__(self) -> str:
        rows = [
            [
                name,
                number(self.before[name], ".2f"),
                number(self.after[name], ".2f"),
                interval(gain, "+.2f"),
            ]
            for name, gain in self.gains.items()
        ]
        before, after = self.milliseconds
        rows.append(["ms per image", f"{before:.2f}", f"{after:.2f}", f"{after / before - 1:+.1%}"])
        accuracy = Table(
            "On the validation data", ["", "Before", "After", "Gain (95% interval)"], rows
        )
        tables = [accuracy, coverage_table(self.intervals)]
        return "\n".join([*self.notes, "", *(table.markdown() for table in tables)])


def before_and_after(
    notes: list[str],
    outputs: Outputs,
    checked: Outputs,
    original: Mapping[str, Any],
    test_cfg: Mapping[str, Any],
    calibration: Calibration,
    times: list[float],
) -> UpgradeResult:
    def aps(settings: Mapping[str, Any]) -> dict[str, np.ndarray]:
        ap = 100 * average_precision(outputs.match(settings), resamples(len(outputs)))
        return dict(mAP=ap.mean(axis=1), AP50=ap[:, 0], AP75=ap[:, 5])

    before, after = aps(original), aps(test_cfg)
    return UpgradeResult(
        notes,
        before={name: values[0] for name, values in before.items()},
        after={name: values[0] for name, values in after.items()},
        gains={name: with_interval(after[name] - before[name]) for name in before},
        milliseconds=times,
        intervals=checked.interval_quality(test_cfg, calibration),
    )
