"""The paired difference in accuracy between two detectors on the same labelled images."""

from typing import Any

import numpy as np

from ...core.bootstrap import Bootstrap
from ...core.matching import Matches
from ...core.precision import class_precisions, mean_of_classes
from ...datasets.labels import name_key
from .detections import Subject


def image_order(subject: Subject, other: Subject) -> np.ndarray:
    """Return, for each image of ``other``, its index in ``subject``."""
    places = {key: index for index, key in enumerate(subject.image_ids)}
    if other.image_ids == subject.image_ids:
        return np.arange(len(other.image_ids))
    if sorted(other.image_ids) != sorted(places):
        raise ValueError("--against needs both models on the same images, but some are left out.")
    return np.array([places[key] for key in other.image_ids])


def paired_difference(
    subject: Subject, matches: Matches, other: Subject, bootstrap: Bootstrap
) -> dict[str, Any]:
    """Return the subject's AP minus the other's, over the classes that both can be judged on.

    Both are scored on the same resamples, so what the choice of scenes does to both cancels out.
    """
    weights, labels = bootstrap.weights, matches.objects.labels[matches.counted]
    ours = class_precisions(matches, weights)
    theirs = class_precisions(other.detect().match(), weights[:, image_order(subject, other)])
    by_name = {name_key(other.classes[label]): aps for label, aps in theirs.items()}
    differences = {
        label: 100 * (aps - by_name[key])
        for label, aps in ours.items()
        if (key := name_key(subject.classes[label])) in by_name
    }
    if not differences:
        raise ValueError("--against needs a class that both models and the labels have.")
    overall, images = mean_of_classes(differences, weights, matches), matches.object_images
    shared = images[np.isin(labels, list(differences))]
    return dict(
        mAP=bootstrap.estimate(overall.mean(axis=1), shared),
        AP50=bootstrap.estimate(overall[:, 0], shared),
        AP75=bootstrap.estimate(overall[:, 5], shared),
        classes=[
            dict(
                name=subject.classes[k],
                mAP=bootstrap.estimate(aps.mean(axis=1), images[labels == k]),
            )
            for k, aps in differences.items()
        ],
    )
