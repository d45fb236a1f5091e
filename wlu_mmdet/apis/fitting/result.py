"""What an upgrade gains, on images that did not fit it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tqdm import trange

from ...core.matching import Columns, match
from ...core.precision import average_precision, resamples, with_interval
from ...core.quality import interval_quality
from ...engine.running import Outputs
from ...report.intervals import coverage_table
from ...report.tables import Table, interval, number
from .steps import Fitted, fit_upgrade


@dataclass
class UpgradeResult:
    """What was done, and what it gave. APs are out of 100."""

    title: str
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
        accuracy = Table(self.title, ["", "Before", "After", "Gain (95% interval)"], rows)
        tables = [accuracy, coverage_table(self.intervals)]
        return "\n".join([*self.notes, "", *(table.markdown() for table in tables)])


def detections_of(outputs: Outputs, fitted: Fitted) -> Columns:
    if not fitted.uses_branch:
        outputs = replace(outputs, candidates=outputs.without_branch())
    return outputs.detect(fitted.test_cfg, fitted.calibration)


def cross_fitted(plain: Outputs, outputs: Outputs, original: dict, start: dict) -> Columns:
    """Repeat the whole upgrade without each part of the images in turn, and apply it to that."""
    count, parts = min(2 if len(outputs) > 600 else 4, len(outputs)), []
    for fold in trange(count, desc="Cross-fitting", leave=False):
        own = np.arange(fold, len(outputs), count)
        others = np.setdiff1d(np.arange(len(outputs)), own).tolist()
        before = plain.subset(others).own_detections(original)
        fitted = fit_upgrade(outputs.subset(others), start, before)
        part = detections_of(outputs.subset(own.tolist()), fitted)
        parts.append({**part, "images": own[part["images"]]})
    shared = set.intersection(*map(set, parts))
    return {name: np.concatenate([part[name] for part in parts]) for name in shared}


def before_and_after(
    title: str,
    notes: list[str],
    plain: Outputs,
    original: Mapping[str, Any],
    detections: Columns,
    description: Mapping[str, Any],
    times: list[float],
) -> UpgradeResult:
    def aps(columns: Columns) -> dict[str, np.ndarray]:
        ap = 100 * average_precision(match(columns, plain.objects), resamples(len(plain)))
        return dict(mAP=ap.mean(axis=1), AP50=ap[:, 0], AP75=ap[:, 5])

    before, after = aps(plain.columns(plain.own_detections(original))), aps(detections)
    return UpgradeResult(
        title,
        notes,
        before={name: values[0] for name, values in before.items()},
        after={name: values[0] for name, values in after.items()},
        gains={name: with_interval(after[name] - before[name]) for name in before},
        milliseconds=times,
        intervals=interval_quality(match(detections, plain.objects, [0.5]), description),
    )
