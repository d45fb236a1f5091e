"""Read a metric's ground truth, and pair it with the evaluated images."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmengine.fileio import get_local_path

from ...datasets.discovery import read_labels
from ...datasets.inspection import inspect_images
from ...datasets.labels import LabelError, LabelledImage, Labels


def load_ground_truth(
    ann_file: str,
    split: str | None,
    img_dir: str | None,
    voc_origin: int | None,
    backend_args: dict | None,
) -> Labels:
    """Return the labels in a local or remote ``ann_file``, read as ``WLUDataset`` reads them."""
    with get_local_path(ann_file, backend_args=backend_args) as local:
        return read_labels(Path(local), split, Path(img_dir) if img_dir else None, voc_origin)


def labels_of_samples(labels: Labels, samples: Sequence[tuple[Any, str | None]]) -> Labels:
    """Select the labels of the evaluated images.

    Images are matched by file name first, because two label files may give an image different ids.

    Args:
        labels: The ground truth of all images.
        samples: The (``img_id``, ``img_path``) of each evaluated image.

    Returns:
        Labels with one image per sample, in order. If all the image files exist, the boxes follow
        their EXIF orientation, as in the dataset.
    """
    by_id = {str(image.id): image for image in labels.images}
    by_name = defaultdict(list)
    for image in labels.images:
        by_name[Path(image.name).stem.casefold()].append(image)

    def find(image_id: Any, path: str | None) -> LabelledImage:
        same_id = by_id.get(str(image_id))
        if same_id and f"/{path}".endswith(f"/{same_id.name}"):
            return copy.copy(same_id)
        matches = [same_id] if same_id else []
        if path:
            matches = by_name.get(Path(path).stem.casefold(), [])
            matches = [i for i in matches if i.name.endswith(Path(path).name)] or matches
        if len(matches) > 1:
            matches = [i for i in matches if i is same_id] or [
                i for i in matches if f"/{path}".endswith(f"/{i.name}")
            ]
        if len(matches) != 1:
            cause = "this dataset image is missing or ambiguous in the evaluator's labels."
            raise LabelError(labels.source, path or f"image {image_id!r}", cause)
        return copy.copy(matches[0])

    picked = replace(labels, images=[find(*sample) for sample in samples])
    paths = [path for _, path in samples if path and Path(path).is_file()]
    if len(paths) == len(samples):
        inspect_images(picked, paths, keep_all=True)
    return picked
