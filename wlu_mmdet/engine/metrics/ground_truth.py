"""An evaluator's labels: read as the dataset reads them, and paired with the evaluated images."""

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
    with get_local_path(ann_file, backend_args=backend_args) as local:
        return read_labels(Path(local), split, Path(img_dir) if img_dir else None, voc_origin)


def labels_of_samples(labels: Labels, samples: Sequence[tuple[Any, str | None]]) -> Labels:
    """Pick the image of each (``img_id``, ``img_path``), and turn its boxes as the dataset did.

    The name decides, because two files may number the same images differently.
    """
    by_id = {str(image.id): image for image in labels.images}
    by_name = defaultdict(list)
    for image in labels.images:
        by_name[Path(image.name).stem.casefold()].append(image)

    def find(image_id: Any, path: str | None) -> LabelledImage:
        numbered = by_id.get(str(image_id))
        if numbered and f"/{path}".endswith(f"/{numbered.name}"):
            return copy.copy(numbered)
        named = [numbered] if numbered else []
        if path:
            named = by_name.get(Path(path).stem.casefold(), [])
            named = [i for i in named if i.name.endswith(Path(path).name)] or named
        if len(named) > 1:
            named = [i for i in named if i is numbered] or [
                i for i in named if f"/{path}".endswith(f"/{i.name}")
            ]
        if len(named) != 1:
            cause = "the dataset has this image, but the evaluator's labels do not have it once."
            raise LabelError(labels.source, path or f"image {image_id!r}", cause)
        return copy.copy(named[0])

    picked = replace(labels, images=[find(*sample) for sample in samples])
    paths = [path for _, path in samples if path and Path(path).is_file()]
    if len(paths) == len(samples):
        inspect_images(picked, paths)
    return picked
