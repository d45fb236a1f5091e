"""Match detections to objects as COCO's evaluation does, for a whole dataset at once.

Detections and objects are ``Columns``: dicts of arrays with one row per box. Both have ``images``
(numbered from 0), ``bboxes`` and ``labels``. Detections also have ``scores``, and objects
``crowd`` and ``areas``.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Columns = dict[str, np.ndarray]

COCO_IOUS = tuple(np.linspace(0.5, 0.95, 10))
AREAS = dict(all=(0, 1e10), small=(0, 32**2), medium=(32**2, 96**2), large=(96**2, 1e10))
COCO_LIMIT = 100  # detections of one class in one image; COCO ignores the rest


@dataclass
class Matches:
    """N detections, best first, matched to G objects at T IoU thresholds."""

    detections: Columns
    objects: Columns
    matched: np.ndarray  # (T, N) the row of the object that a true positive found, else -1
    ignored: np.ndarray  # (T, N) neither a true nor a false positive
    counted: np.ndarray  # (G,) objects that count as missed if they are not found

    def pairs(self) -> tuple[Columns, Columns]:
        """Return the true positives at the first threshold, and their objects."""
        hits = self.matched[0] >= 0
        return rows_of(self.detections, hits), rows_of(self.objects, self.matched[0, hits])


def rows_of(table: Columns, rows: np.ndarray) -> Columns:
    return {name: values[rows] for name, values in table.items()}


def stacked(images: Sequence[Columns]) -> Columns:
    """Join the detections of each image into one table."""
    table = {name: np.concatenate([image[name] for image in images]) for name in images[0]}
    counts = [len(image["scores"]) for image in images]
    return {**table, "images": np.repeat(np.arange(len(images)), counts)}


def objects_table(images: Sequence[Sequence[Mapping[str, Any]]]) -> Columns:
    """Tabulate each image's ``instances``, as MMDetection's datasets give them."""
    flat = [instance for instances in images for instance in instances]
    boxes = np.array([instance["bbox"] for instance in flat], float).reshape(-1, 4)
    areas = zip(flat, _areas(boxes), strict=True)
    return dict(
        images=np.repeat(np.arange(len(images)), [len(instances) for instances in images]),
        bboxes=boxes,
        labels=np.array([instance["bbox_label"] for instance in flat], int),
        crowd=np.array([instance.get("ignore_flag", 0) for instance in flat], bool),
        areas=np.array([instance.get("area", area) for instance, area in areas], float),
    )


def detection_limit(objects: Columns) -> int:
    """How many detections of a class count in an image: COCO's 100, unless more objects do."""
    most = int(_ranks(_groups(objects)[~objects["crowd"]]).max(initial=0)) + 1
    return COCO_LIMIT if most <= COCO_LIMIT else max(1000, 2 * most)


def match(
    detections: Columns,
    objects: Columns,
    ious: Sequence[float] = COCO_IOUS,
    area: str = "all",
    limit: int | None = None,
) -> Matches:
    """Give each detection, best first, the free object of its class that it overlaps most.

    A crowd can absorb any number of detections, and is taken only if nothing else fits. Tied
    scores go by image and then by row.
    """
    detections = rows_of(detections, np.lexsort((detections["images"], -detections["scores"])))
    limit = limit or detection_limit(objects)
    detections = rows_of(detections, _ranks(_groups(detections)) < limit)
    low, high = AREAS[area]
    counted = ~objects["crowd"] & (objects["areas"] >= low) & (objects["areas"] <= high)

    rows, wanted, overlaps = _overlaps(detections, objects, min(ious))
    preference = np.lexsort((-wanted, -overlaps, ~counted[wanted], rows))
    rows, wanted, overlaps = rows[preference], wanted[preference], overlaps[preference]
    matched = np.full((len(ious), len(detections["scores"])), -1)
    for row, iou in zip(matched, ious, strict=True):
        close = overlaps >= min(iou, 1 - 1e-10)
        chosen = _greedy(rows[close].tolist(), wanted[close].tolist(), objects["crowd"].tolist())
        row[list(chosen)] = list(chosen.values())

    corners = detections["bboxes"].astype(float)
    areas = (corners[:, 2:] - corners[:, :2]).prod(axis=1)  # COCO ignores a negative one
    true = np.append(counted, False)[matched]
    ignored = np.where(matched >= 0, ~true, (areas < low) | (areas > high))
    return Matches(detections, objects, np.where(true, matched, -1), ignored, counted)


def _greedy(rows: list[int], wanted: list[int], crowd: list[bool]) -> dict[int, int]:
    chosen, taken = {}, set()
    for detection, target in zip(rows, wanted, strict=True):
        if detection not in chosen and (crowd[target] or target not in taken):
            chosen[detection] = target
            taken.add(target)
    return chosen


def _overlaps(detections: Columns, objects: Columns, min_iou: float) -> list[np.ndarray]:
    """List the (detection, object, IoU) of one image and class that reach ``min_iou``."""
    order = _groups(objects).argsort(kind="stable")
    starts, ends = (
        _groups(objects)[order].searchsorted(_groups(detections), side)
        for side in ("left", "right")
    )
    parts = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
    rows = np.arange(len(starts))
    for nth in range((ends - starts).max(initial=0)):  # so that memory is linear in crowded images
        rows = rows[starts[rows] + nth < ends[rows]]
        wanted = order[starts[rows] + nth]
        a, b = detections["bboxes"][rows].astype(float), objects["bboxes"][wanted]
        shared = _areas(np.hstack([np.maximum(a, b)[:, :2], np.minimum(a, b)[:, 2:]]))
        union = _areas(a) + np.where(objects["crowd"][wanted], 0, _areas(b) - shared)
        ious = shared / union.clip(min=1e-30)
        close = ious >= min(min_iou, 1 - 1e-10)
        parts.append((rows[close], wanted[close], ious[close]))
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


def _areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).clip(min=0).prod(axis=1)


def _groups(table: Columns) -> np.ndarray:
    return table["images"].astype(np.int64) * 2**32 + table["labels"]


def _ranks(groups: np.ndarray) -> np.ndarray:
    """Count, for each row, the earlier rows of its group."""
    order = groups.argsort(kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - groups[order].searchsorted(groups[order])
    return ranks
