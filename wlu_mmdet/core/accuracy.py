"""Measure a detector's accuracy, as plain data. AP is in points, from 0 to 100."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from .bootstrap import Bootstrap
from .labelled import LabelledBoxes
from .matching import Matches, match
from .precision import class_precisions, mean_of_classes, precision_and_recall
from .scenes import natural_key

_POINTS = (0, 100)


def accuracy(matches: Matches, classes: Sequence[str], bootstrap: Bootstrap) -> dict[str, Any]:
    """Return AP with its interval, and precision and recall by threshold: overall and by class."""
    by_class = {k: 100 * aps for k, aps in class_precisions(matches, bootstrap.weights).items()}
    overall, images = mean_of_classes(by_class, bootstrap.weights, matches), matches.object_images

    def of_class(label: int) -> dict[str, Any]:
        own = images[matches.objects.labels[matches.counted] == label]
        mean_ap = bootstrap.estimate(by_class[label].mean(axis=1), own, _POINTS)
        row = dict(name=classes[label], objects=len(own), mAP=mean_ap, AP50=by_class[label][0, 0])
        return row | _curves(matches, label)

    return dict(
        objects=len(images),
        mAP=bootstrap.estimate(overall.mean(axis=1), images, _POINTS),
        AP50=bootstrap.estimate(overall[:, 0], images, _POINTS),
        AP75=bootstrap.estimate(overall[:, 5], images, _POINTS),
        classes=list(map(of_class, by_class)),
        **_curves(matches),
    )


def _curves(matches: Matches, label: int | None = None) -> dict[str, Any]:
    """Return the ``curves``, and the threshold on them with the ``best`` F1."""
    curves = precision_and_recall(matches, label)
    best = {name: float(values[curves["F1"].argmax()]) for name, values in curves.items()}
    return dict(curves={name: each.round(4).tolist() for name, each in curves.items()}, best=best)


def at_thresholds(
    matches: Matches, kept: np.ndarray, bootstrap: Bootstrap, label: int | None = None
) -> dict[str, Any]:
    """Return the ``recall`` and ``precision`` at IoU 0.5 of the (N,) ``kept`` detections."""
    detections, objects = matches.detections, matches.counted
    kept = kept & ~matches.ignored[0]
    if label is not None:
        kept, objects = (
            kept & (detections.labels == label),
            objects & (matches.objects.labels == label),
        )
    is_true = matches.matched[0] >= 0
    is_found = np.isin(np.flatnonzero(objects), matches.matched[0, kept])
    return dict(
        recall=bootstrap.mean(is_found, matches.objects.images[objects], (0, 1)),
        precision=bootstrap.mean(is_true[kept], detections.images[kept], (0, 1)),
    )


def accuracy_by_group(labelled: LabelledBoxes, groups: Sequence[str], keep: Any) -> list[dict]:
    """Return each group's mAP, and the recall and precision of the boxes that ``keep`` selects."""
    rows, names = [], sorted(set(groups), key=natural_key)
    for name in names:
        part = labelled.subset(np.flatnonzero(np.asarray(groups) == name))
        matches, bootstrap = part.match(), Bootstrap(part.scenes, 100)
        aps = mean_of_classes(
            class_precisions(matches, bootstrap.weights), bootstrap.weights, matches
        )
        mean_ap = bootstrap.estimate(100 * aps.mean(axis=1), matches.object_images, _POINTS)
        row = dict(name=name, images=len(part), mAP=mean_ap["value"], mAP_interval=mean_ap)
        rows.append(row | at_thresholds(matches, keep(matches.detections), bootstrap))
    return rows


def confusion(matches: Matches, kept: np.ndarray, classes: Sequence[str]) -> list[dict]:
    """Count the pairs of a ``truth`` class and a ``predicted`` one, among the ``kept`` detections.

    What is left after matching within classes is matched across them. ``predicted`` is None for a
    missed object, and ``truth`` is None for a false alarm.
    """
    detections, objects, matched = matches.detections, matches.objects, matches.matched[0]
    is_missed = matches.counted & ~np.isin(np.arange(len(objects)), matched[kept])
    false, missed = detections[kept & (matched < 0) & ~matches.ignored[0]], objects[is_missed]
    false, missed = false.replace(rows=false.labels), missed.replace(rows=missed.labels)
    false, missed = (each.replace(labels=each.labels * 0) for each in (false, missed))
    rest = match(false, missed, [0.5], limit=len(false) + 1)
    truths = np.append(missed.rows, -1)[rest.matched[0]]
    pairs = Counter(zip(truths.tolist(), rest.detections.rows.tolist(), strict=True))
    pairs.update((label, label) for label in detections.labels[kept & (matched >= 0)].tolist())
    unmatched = np.delete(missed.rows, rest.matched[0, rest.matched[0] >= 0])
    pairs.update((label, -1) for label in unmatched.tolist())
    names = [*classes, None]
    return [
        dict(truth=names[a], predicted=names[b], count=n) for (a, b), n in sorted(pairs.items())
    ]
