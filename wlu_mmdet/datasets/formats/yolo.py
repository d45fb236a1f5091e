"""YOLO: one text file for each image, with a row for each box, polygon or pose."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..labels import Box, LabelError, checked_box
from .reading import read_lines


class Row(NamedTuple):
    file: Path
    record: str
    name: str
    values: list[float]


def read(file: Path, names: Mapping[int, str]) -> list[Row]:
    rows = []
    for number, line in enumerate(read_lines(file), 1):
        if not line:
            continue
        record = f"line {number}"
        try:
            label, *values = map(float, line.split())
        except ValueError:
            raise LabelError(file, record, f"{line!r} is not all numbers.") from None
        if label not in names:
            raise LabelError(file, record, f"class {label:g} has no name in the list of classes.")
        rows.append(Row(file, record, names[int(label)], values))
    return rows


def are_poses(rows: Sequence[Row]) -> bool | None:
    """Tell whether the long rows are a box and its keypoints, or polygons. None if both fit.

    Poses have one length, and keypoints that lie in their box. A polygon can pass for that, but
    it has no visibility flags, and its second point, a pose's size, lies near the others.
    """
    long = [row.values for row in rows if len(row.values) > 5]
    if len({len(values) for values in long}) != 1:
        return False
    steps = [step for step in (3, 2) if (len(long[0]) - 4) % step == 0]
    for step in steps:
        if step == 3:
            flags = {flag for values in long for flag in values[6::3]}
            if len(steps) == 1 and all(0 <= flag <= 2 for flag in flags):
                return True
            if not flags <= {0, 1, 2}:
                continue
            if 2 in flags:
                return True
        if sum(_holds_keypoints(values, step) for values in long) >= 0.8 * len(long):
            far = sum(not _holds(values, values[2], values[3]) for values in long)
            return step == 3 or far >= len(long) / 4 or None
    return False


def _holds_keypoints(values: list[float], step: int) -> bool:
    x, y, width, height = values[:4]
    in_image = abs(x - 0.5) + width / 2 <= 0.55 and abs(y - 0.5) + height / 2 <= 0.55
    points = zip(values[4::step], values[5::step], strict=True)
    return in_image and all(_holds(values, *point) for point in points if any(point))


def _holds(values: list[float], x: float, y: float) -> bool:
    return abs(x - values[0]) <= 0.6 * values[2] and abs(y - values[1]) <= 0.6 * values[3]


def box_of(row: Row, pose: bool) -> Box:
    """Return a row's box, in shares of the image's size."""
    file, record, name, values = row
    values = values[:4] if pose else values
    if len(values) < 4 or len(values) % 2:
        cause = f"it has {len(values) + 1} numbers, not a class and a box or polygon."
        raise LabelError(file, record, cause)
    if not all(-0.5 <= value <= 1.5 for value in values):
        raise LabelError(file, record, "its numbers must be shares of the image's size, in 0..1.")
    if len(values) == 4:
        values = [values[0] - values[2] / 2, values[1] - values[3] / 2, *values[2:]]
    else:
        xs, ys = values[::2], values[1::2]
        values = [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
    x, y, width, height = checked_box(values, file, record)
    return Box(x, y, width, height, name)
