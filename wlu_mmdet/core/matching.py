"""Match detections to objects as COCO's evaluation does, for a whole dataset at once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from .boxes import box_area, box_iou, intersection_area
from .table import BoxTable, ranks_in_groups

COCO_IOUS = tuple(np.linspace(0.5, 0.95, 10))
AREAS = dict(all=(0, 1e10), small=(0, 32**2), medium=(32**2, 96**2), large=(96**2, 1e10))
COCO_LIMIT = 100  # detections of one class in one image; COCO ignores the rest


@dataclass
class Matches:
    """N detections, best first, matched to G objects at T IoU thresholds."""

    detections: BoxTable
    objects: BoxTable
    matched: np.ndarray  # (T, N) the row of the object that a true positive found, else -1
    ignored: np.ndarray  # (T, N) neither a true nor a false positive
    counted: np.ndarray  # (G,) objects that count as missed if they are not found

    @property
    def object_images(self) -> np.ndarray:
        """The image of each object that counts."""
        return self.objects.images[self.counted]

    def pairs(self) -> tuple[BoxTable, BoxTable]:
        """Return the true positives at the first IoU threshold, and their objects, row by row."""
        hits = self.matched[0] >= 0
        return self.detections[hits], self.objects[self.matched[0, hits]]


def detection_limit(objects: BoxTable) -> int:
    """Return how many detections of a class count in an image: 100, or more for dense images."""
    most = int(ranks_in_groups(_groups(objects)[~objects.crowd]).max(initial=0)) + 1
    return COCO_LIMIT if most <= COCO_LIMIT else max(1000, 2 * most)


def match(
    detections: BoxTable,
    objects: BoxTable,
    ious: Sequence[float] = COCO_IOUS,
    area: str = "all",
    limit: int | None = None,
) -> Matches:
    """Assign each detection, best first, to the unmatched object of its class with the highest IoU.

    A crowd can absorb any number of detections, and is taken only if nothing else fits. Tied
    scores are ordered by image and then by row.

    Args:
        detections: A table of NumPy arrays.
        objects: The ground truth, with ``crowd`` and ``areas``.
        ious: The IoU thresholds.
        area: A key of ``AREAS``. Boxes outside that range of areas are ignored.
        limit: The most detections of a class that count in an image; see ``detection_limit``.

    Returns:
        The detections that count, sorted by descending score, and what each one matched.
    """
    order = np.lexsort((detections.images, -detections.scores))
    ranks = ranks_in_groups(_groups(detections)[order])
    detections = detections[order[ranks < (limit or detection_limit(objects))]]
    low, high = AREAS[area]
    counted = ~objects.crowd & (objects.areas >= low) & (objects.areas <= high)

    rows, targets, overlaps = _overlaps(detections, objects, min(ious))
    preference = np.lexsort((-targets, -overlaps, ~counted[targets], rows))
    rows, targets, overlaps = rows[preference], targets[preference], overlaps[preference]
    matched = np.full((len(ious), len(detections.scores)), -1)
    for row, iou in zip(matched, ious, strict=True):
        close = overlaps >= min(iou, 1 - 1e-10)
        chosen = _greedy(rows[close].tolist(), targets[close].tolist(), objects.crowd.tolist())
        row[list(chosen)] = list(chosen.values())

    areas = box_area(detections.bboxes.astype(float))
    true = np.append(counted, False)[matched]
    ignored = np.where(matched >= 0, ~true, (areas < low) | (areas > high))
    return Matches(detections, objects, np.where(true, matched, -1), ignored, counted)


def _greedy(rows: list[int], targets: list[int], crowd: list[bool]) -> dict[int, int]:
    chosen, taken = {}, set()
    for detection, target in zip(rows, targets, strict=True):
        if detection not in chosen and (crowd[target] or target not in taken):
            chosen[detection] = target
            taken.add(target)
    return chosen


def _overlaps(detections: BoxTable, objects: BoxTable, min_iou: float) -> list[np.ndarray]:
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
        targets = order[starts[rows] + nth]
        a, b = detections.bboxes[rows].astype(float), objects.bboxes[targets]
        covered = intersection_area(a, b) / box_area(a).clip(min=1e-30)
        ious = np.where(objects.crowd[targets], covered, box_iou(a, b))  # COCO's rule for crowds
        close = ious >= min(min_iou, 1 - 1e-10)
        parts.append((rows[close], targets[close], ious[close]))
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


def _groups(table: BoxTable) -> np.ndarray:
    return table.images.astype(np.int64) * 2**32 + table.labels
