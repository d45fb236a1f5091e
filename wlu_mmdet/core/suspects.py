"""Find labels that are probably wrong.

What a fault looks like depends on the detector and the data: a weak detector disagrees with many
good labels. So copies of the labels are corrupted on purpose, and a classifier learns to tell the
copies from the originals by their relation to the detections. The originals that look most like
the copies are the suspects.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from .boxes import box_sizes, edge_sizes, intersection_area
from .calibration.ensemble import FOLDS, fit_ensemble
from .table import BoxTable

KINDS = ("misplaced_edge", "wrong_class", "box_on_nothing", "missing_object")
_MIN_SCORE = 0.5  # below this, a label is more like the others than like a corrupted one
_MIN_CHANCE, _MAX_DETECTIONS = 0.02, 300  # limit the detections that are compared with the labels
_MIN_LABELS, _PRIOR = 30, 40.0
_SAME_BOX = 0.9  # the IoU above which two labels are of one object

Rows = dict[str, np.ndarray]  # training examples: `features`, `kinds`, and what a suspect needs


class Suspect(NamedTuple):
    """A label that is probably wrong or missing, and the suggested correction."""

    image: int
    kind: str
    score: float  # from 0.5 to 1: how much more it looks like a corrupted label than a real one
    label: int | None
    box: list[float] | None
    suggested_label: int | None
    suggested_box: list[float] | None


def find_suspects(detections: BoxTable, objects: BoxTable, limits: np.ndarray) -> list[Suspect]:
    """Return the suspect labels, the most probable fault first: up to 500, or a fifth.

    Args:
        detections: A table of NumPy arrays.
        objects: The labels.
        limits: (images, 4) each image's width, height, width and height.
    """
    if (~objects.crowd).sum() < _MIN_LABELS:
        return []
    rng, of_labels, of_detections = np.random.default_rng(0), [], []
    labels = objects.labels[~objects.crowd]
    classes = (labels, np.unique(labels))  # to draw a wrong class by its frequency, or evenly
    doubles: list[Suspect] = []
    for image, (found, labelled) in enumerate(_by_image(detections, objects, len(limits))):
        doubles += _double_labels(image, found, labelled)
        of_labels.append(_label_rows(image, found, labelled, limits[image], classes, rng))
        of_detections.append(_detection_rows(image, found, labelled))
    suspects = [*_label_faults(_joined(of_labels)), *_missing_objects(_joined(of_detections))]
    listed = {(each.image, *(each.box or ())) for each in doubles}
    suspects = doubles + [s for s in suspects if (s.image, *(s.box or ())) not in listed]
    return sorted(suspects, key=lambda suspect: -suspect.score)[: max(500, len(labels) // 5)]


def _double_labels(image: int, found: BoxTable, labelled: BoxTable) -> Iterator[Suspect]:
    """Yield each label on the same box as one of another class, which the detector prefers."""
    labelled = labelled[~labelled.crowd]
    boxes, labels = labelled.bboxes, labelled.labels
    fits = (_overlaps(boxes, found.bboxes)[0] >= 0.5) & (labels[:, None] == found.labels)
    support = (fits * found.scores).max(axis=1)
    ranks = support.argsort(kind="stable").argsort()
    rivals = (_overlaps(boxes, boxes)[0] > _SAME_BOX) & (labels[:, None] != labels)
    for row, other in zip(*np.nonzero(rivals & (ranks[:, None] < ranks)), strict=True):
        # On the classifier's scale, these odds rank it with a clear fault of another kind.
        box, odds = boxes[row].tolist(), float(10 + 100 * support[other] * (1 - support[row]))
        yield Suspect(
            image, KINDS[1], odds / (1 + odds), int(labels[row]), box, int(labels[other]), box
        )


def _by_image(
    detections: BoxTable, objects: BoxTable, count: int
) -> Iterator[tuple[BoxTable, BoxTable]]:
    """Yield each image's likeliest detections, and its labels.

    A detection's ``scores`` become its probability, and ``edge_stds`` the half-widths of its
    intervals. The last detection is a placeholder of class -1, which overlaps nothing.
    """
    chances = detections.scores if detections.probabilities is None else detections.probabilities
    half_widths = 0.15 * edge_sizes(detections.bboxes)
    if detections.edge_intervals is not None:
        half_widths = np.diff(detections.edge_intervals)[..., 0] / 2
    likely = BoxTable(detections.images, detections.bboxes, chances, detections.labels)
    likely = likely.replace(edge_stds=half_widths + 0.5)[np.lexsort((-chances, likely.images))]
    likely, objects = (
        likely[likely.scores > _MIN_CHANCE],
        objects[objects.images.argsort(kind="stable")],
    )
    zero, outside = np.zeros(1, int), np.array([[-2, -2, -1, -1]])
    blank = BoxTable(zero, outside, zero, zero - 1, edge_stds=np.ones((1, 4)))
    for image in range(count):
        found, labelled = (
            np.arange(*table.images.searchsorted([image, image + 1])) for table in (likely, objects)
        )
        found = found[: max(_MAX_DETECTIONS, 2 * len(labelled))]
        yield BoxTable.cat([likely[found], blank]), objects[labelled]


def _overlaps(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the (A, B) IoU, the share of ``a`` that lies in ``b``, and that of ``b`` in ``a``."""
    shared = intersection_area(a[:, None], b)
    of_a, of_b = _areas(a)[:, None], _areas(b)
    return shared / (of_a + of_b - shared), shared / of_a, shared / of_b


def _areas(boxes: np.ndarray) -> np.ndarray:
    return box_sizes(boxes).clip(min=0.1).prod(axis=1)


def _select(examples: Rows, mask: np.ndarray) -> Rows:
    return {name: values[mask] for name, values in examples.items()}


def _logit(chances: np.ndarray) -> np.ndarray:
    return np.log((chances + 0.01) / (1.01 - chances))


def _corrupted(
    labelled: BoxTable, limit: np.ndarray, classes: tuple, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the boxes and classes as they are, and then with each of the first three faults."""
    boxes, labels, count = labelled.bboxes, labelled.labels, len(labelled.labels)
    moves = rng.uniform(0.15, 0.5, (count, 1)) * rng.choice([-1, 1], (count, 1))
    moved = boxes + moves * edge_sizes(boxes) * np.eye(4)[rng.integers(4, size=count)]
    renamed = np.where(rng.random(count) < 0.5, *(rng.choice(pool, count) for pool in classes))
    sizes = edge_sizes(boxes)[:, :2]
    corners = rng.random((count, 2)) * (limit[:2] - sizes).clip(min=0)
    all_boxes = [boxes, moved, boxes, np.hstack([corners, corners + sizes])]
    return np.vstack(all_boxes).clip(0, limit), np.concatenate([labels, labels, renamed, labels])


def _label_rows(
    image: int,
    found: BoxTable,
    labelled: BoxTable,
    limit: np.ndarray,
    classes: tuple,
    rng: np.random.Generator,
) -> Rows:
    """Describe each label, and its spoilt copies, by the detections that bear on it."""
    labelled = labelled[~labelled.crowd]
    count, chances = len(labelled.labels), found.scores
    boxes, labels = _corrupted(labelled, limit, classes, rng)
    kinds, sources = np.repeat(np.arange(4), count), np.tile(np.arange(count), 4)
    ious, inside = _overlaps(boxes, found.bboxes)[:2]
    same, rows = labels[:, None] == found.labels, np.arange(len(boxes))

    # How well another label than the copy's original accounts for each detection.
    claims = ious[:count] * same[:count]
    second, first = np.sort(np.pad(claims, [(2, 0), (0, 0)]), axis=0)[-2:]
    claimed: Any = np.where((claims[sources] == first) & (kinds < 3)[:, None], second, first)
    support = chances * (1 - 0.9 * (claimed > ious))

    sizes = edge_sizes(boxes).clip(min=1)
    features = [np.log(sizes[:, :2]), np.log(_areas(boxes) / limit[:2].prod())]
    features += [(ious**2 * chances).max(axis=1), (inside * same * chances).max(axis=1)]
    picks = []
    for weights in (same * ious**2, same * ious**8, ~same * ious**4):
        picks.append(pick := (weights * support + 1e-9 * (found.labels < 0)).argmax(axis=1))
        errors = np.abs(boxes - found.bboxes[pick]) * (found.labels[pick] >= 0)[:, None]
        features += [_logit(chances[pick]), ious[rows, pick], claimed[rows, pick]]
        features += [
            np.log(np.sort(errors / unit) + 0.03) for unit in (sizes, found.edge_stds[pick])
        ]

    own, other = picks[0], picks[2]
    misses = np.abs(boxes - found.bboxes[own]) / found.edge_stds[own]
    mended = np.where(np.eye(4)[misses.argmax(axis=1)] > 0, found.bboxes[own], boxes)
    table = dict(features=np.column_stack(features), kinds=kinds, labels=labels, bboxes=boxes)
    table |= dict(mended=mended, other_labels=found.labels[other], own_labels=found.labels[own])
    table["images"] = np.full(len(boxes), image)
    changed = (np.abs(boxes - boxes[sources]) > 0.1 * sizes).any(axis=1) | (
        labels != labels[sources]
    )
    return _select(table, (kinds == 0) | changed)


def _detection_rows(image: int, found: BoxTable, labelled: BoxTable) -> Rows:
    """Describe each detection without a label, and each with one as if that were missing."""
    found = found[found.labels >= 0]
    ious, inside, holds = _overlaps(found.bboxes, labelled.bboxes)
    same, crowd = found.labels[:, None] == labelled.labels, labelled.crowd
    fits = (ious >= 0.5) & same & ~crowd
    owns = fits & (fits.cumsum(axis=0) == 1)  # the likeliest detection of each label
    owns &= owns.cumsum(axis=1) == 1
    kept = ~owns & ~crowd
    overlaps = [ious * same * kept, ious * kept, inside * same * kept, holds * same * kept]
    overlaps += [inside * kept, inside * same * crowd]
    among, within, _ = (np.tril(x, -1) * found.scores for x in _overlaps(*[found.bboxes] * 2))
    features = [_logit(found.scores), np.log(edge_sizes(found.bboxes)[:, :2] + 1)]
    features += [each.max(axis=1, initial=0) for each in (*overlaps, among, within)]
    table = dict(features=np.column_stack(features), kinds=owns.any(axis=1).astype(int))
    table |= dict(labels=found.labels, bboxes=found.bboxes, images=np.full(len(ious), image))
    return _select(table, owns.any(axis=1) | (~fits.any(axis=1) & (found.scores > 0.1)))


def _joined(parts: list[Rows]) -> Rows:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _chances(table: Rows, kinds: int) -> tuple[Rows, np.ndarray]:
    """Return the real rows, and for each the (kinds - 1) chances of a fault."""
    real = table["kinds"] == 0
    if real.all() or not real.any():
        return _select(table, real), np.zeros((real.sum(), kinds - 1))
    targets = torch.from_numpy(table["kinds"]).long()

    def losses(logits: Tensor, rows: Tensor) -> Tensor:
        return cross_entropy(logits.mT, targets[rows].expand(FOLDS, -1), reduction="none")

    features, labels, images = (
        torch.from_numpy(table[k]) for k in ("features", "labels", "images")
    )
    inputs = (features.float(), labels, images % FOLDS)
    logits = fit_ensemble(*inputs, losses, kinds, _PRIOR).held_out(*inputs)
    return _select(table, real), logits.softmax(dim=1).numpy()[real, 1:]


def _label_faults(table: Rows) -> Iterator[Suspect]:
    rows, chances = _chances(table, kinds=4)
    chances[:, :2] *= np.stack([rows["own_labels"], rows["other_labels"]], axis=1) >= 0
    for row in np.flatnonzero(chances.sum(axis=1) > _MIN_SCORE):
        kind = chances[row].argmax()
        label, box = int(rows["labels"][row]), rows["bboxes"][row].tolist()
        mends = [(label, rows["mended"][row].tolist()), (int(rows["other_labels"][row]), box)]
        mend = mends[kind] if kind < 2 else (None, None)
        yield Suspect(
            int(rows["images"][row]), KINDS[kind], float(chances[row].sum()), label, box, *mend
        )


def _missing_objects(table: Rows) -> Iterator[Suspect]:
    rows, chances = _chances(table, kinds=2)
    likely = _select(dict(rows, chances=chances[:, 0]), chances[:, 0] > _MIN_SCORE)
    columns = (likely[name].tolist() for name in ("chances", "images", "labels", "bboxes"))
    for chance, image, label, box in zip(*columns, strict=True):
        yield Suspect(image, KINDS[3], chance, None, None, label, box)
