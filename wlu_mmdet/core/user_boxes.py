"""Check the boxes that a user gives, and put them into a table."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from .boxes import Array, box_sizes
from .labelled import stacked
from .table import BoxTable


def as_array(values: Array) -> np.ndarray:
    """Return a list, an array, or a tensor on any device as a NumPy array."""
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() else values  # NumPy has no bfloat16
    return np.asarray(values)


def table_from(
    images: Sequence[Mapping[str, Array]], sizes: Sequence[Any], fitted_for: Mapping[str, Any]
) -> BoxTable:
    """Return a table of NumPy arrays, or raise ``ValueError`` if the boxes cannot be right.

    Args:
        images: For each image, ``boxes``, ``labels``, and optionally ``scores``.
        sizes: The width and height of each image.
        fitted_for: A calibrator's ``settings``. A label becomes its index in ``labels``, or in
            ``classes``. Without ``classes``, a label that the fit did not see is allowed.
    """
    labels, classes = fitted_for["labels"], fitted_for.get("classes", [])
    indices = {key: index for keys in (classes, labels) for index, key in enumerate(keys)}
    parts: list[dict] = []
    for image, size in zip(images, sizes, strict=True):
        if "boxes" not in image or np.shape(size) != (2,) or not min(size) > 0:
            raise ValueError("Each image needs `boxes`, and a size as (width, height).")
        given, boxes = as_array(image["labels"]).tolist(), as_array(image["boxes"])
        scores = as_array(image.get("scores", [1] * len(given)))
        if (given or boxes.size) and (boxes.shape, scores.shape) != (
            (len(given), 4),
            (len(given),),
        ):
            raise ValueError("boxes must be (N, 4), and scores and labels (N,).")
        for label in set(given) - indices.keys():
            if classes or isinstance(label, str) != isinstance(labels[0], str):
                known = f"the labels {labels}" + f" and the classes {classes}" * bool(classes)
                raise ValueError(f"The label {label!r} is unknown. The calibrator has {known}.")
            indices[label] = len(indices)  # it gets the calibration that all classes share
        boxes = boxes.reshape(-1, 4).astype(np.float32)
        extent = boxes[:, 2:].max(axis=0, initial=0)
        if (extent > np.multiply(size, 1.25)).any() and (extent <= np.flip(size)).all():
            raise ValueError(f"The boxes do not fit into {tuple(size)}. A size is (width, height).")
        rows = np.array([indices[label] for label in given], np.int64)
        parts.append(dict(bboxes=boxes, scores=scores.astype(np.float32), labels=rows))
    table = stacked(parts)
    if problem := box_format_problem(table.bboxes, table.scores):
        raise ValueError(problem)
    return table


def box_format_problem(boxes: np.ndarray, scores: np.ndarray) -> str | None:
    """Return what is wrong with (N, 4) boxes and (N,) scores from a user, or None if nothing is."""
    if not (np.isfinite(boxes).all() and np.isfinite(scores).all()):
        return "Some boxes or scores are NaN or infinite."
    if ((scores < 0) | (scores > 1)).any():
        found = f"{scores.min():g} to {scores.max():g}"
        return f"Scores must be in 0..1, but run from {found}. Are they percentages or logits?"
    # Clipping turns a few boxes inside out, so those alone are no sign of a mistake.
    if (box_sizes(boxes) < 0).any(axis=1).sum() > len(boxes) / 3:
        return "Many boxes have a negative width or height. Are they in another box format?"
    if (boxes[:, 2:] <= 2).all(axis=1).sum() > len(boxes) / 2:
        return "The boxes are normalised to 0..1, but must be in pixels."
    return None
