"""YOLO: one text file for each image, with a row for each box, polygon or pose."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..labels import Box, LabelError, checked_box
from .reading import read_lines


class Row(NamedTuple):
    """One line of a YOLO label file."""

    file: Path
    record: str  # such as "line 3", for error messages
    name: str  # the class name
    values: list[float]  # the numbers after the class


def read(file: Path, names: Mapping[int, str]) -> list[Row]:
    """Return the rows of a label file. ``names`` maps class numbers to class names."""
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
    """Return True if the long rows are poses, False if they are polygons, and None if both fit.

    A pose is a box followed by keypoints, each (x, y) or (x, y, visibility). All poses have the
    same length, and their keypoints lie inside the box. Polygons can pass these tests too. But a
    polygon has no visibility flags, and its second point, which in a pose is the box's width and
    height, lies near its other points.
    """
    long_rows = [row.values for row in rows if len(row.values) > 5]
    if len({len(values) for values in long_rows}) != 1:
        return False
    point_sizes = [point_size for point_size in (3, 2) if (len(long_rows[0]) - 4) % point_size == 0]
    for point_size in point_sizes:
        if point_size == 3:
            flags = {flag for values in long_rows for flag in values[6::3]}
            if len(point_sizes) == 1 and all(0 <= flag <= 2 for flag in flags):
                return True
            if not flags <= {0, 1, 2}:
                continue
            if 2 in flags:
                return True
        if sum(_fits_pose(values, point_size) for values in long_rows) >= 0.8 * len(long_rows):
            far = sum(not _in_box(values, values[2], values[3]) for values in long_rows)
            return point_size == 3 or far >= len(long_rows) / 4 or None
    return False


def _fits_pose(values: list[float], point_size: int) -> bool:
    x, y, width, height = values[:4]
    in_image = abs(x - 0.5) + width / 2 <= 0.55 and abs(y - 0.5) + height / 2 <= 0.55
    points = zip(values[4::point_size], values[5::point_size], strict=True)
    return in_image and all(_in_box(values, *point) for point in points if any(point))


def _in_box(values: list[float], x: float, y: float) -> bool:
    return abs(x - values[0]) <= 0.6 * values[2] and abs(y - values[1]) <= 0.6 * values[3]


def box_of(row: Row, pose: bool) -> Box:
    """Return the box of a row, normalised to [0, 1]. For a polygon, return its bounding box."""
    file, record, name, values = row
    values = values[:4] if pose else values
    if len(values) < 4 or len(values) % 2:
        cause = f"it has {len(values) + 1} numbers, not a class and a box or polygon."
        raise LabelError(file, record, cause)
    if not all(-0.5 <= value <= 1.5 for value in values):
        cause = "its numbers must be normalised by the image's size, to 0..1."
        raise LabelError(file, record, cause)
    if len(values) == 4:
        values = [values[0] - values[2] / 2, values[1] - values[3] / 2, *values[2:]]
    else:
        xs, ys = values[::2], values[1::2]
        values = [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
    x, y, width, height = checked_box(values, file, record)
    return Box(x, y, width, height, name)
