"""Choose a model, an input size and a schedule for some data and a device."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...datasets.labels import LabelledImage

# The shorter side of a box at the input, in pixels: the finest level has a stride of 8.
_MIN_MEDIAN, _MIN_CLASS_MEDIAN, _MIN_SMALLEST = 16, 12, 8


@dataclass
class Recipe:
    base: str  # a shipped config
    size: int  # the longer side of the input
    crop: int | None  # the side of the training crops, if whole images would cost too much
    batch_size: int
    iterations: int
    learning_rate: float
    gpu: bool

    @property
    def warm_up(self) -> int:
        return int(np.clip(self.iterations // 20, 2, 1000))


def choose_recipe(
    images: Sequence[LabelledImage], gpu: bool, pretrained: int | None = None
) -> Recipe:
    """Take COCO's Darknet-53 for a GPU and a new small network for a CPU.

    Args:
        pretrained: The number of parameters of another model to start from.
    """
    least, most = (416, 832) if gpu else (320 if pretrained else 256, 512)
    size = max(least, 32 * math.ceil(_size_that_keeps_objects(images) / 32))
    crop = most if size > most else None
    if gpu:
        base, batch_size, pretrained = "yolo_wlu_d53_416_finetune", 8, pretrained or 62_000_000
        seen = np.clip(60 * len(images), 12_000, 1_000_000)
    else:
        base, batch_size = "yolo_wlu_tiny", 4
        seen = np.clip(36 * len(images), 4_000, 60_000)
    # AdamW's rate for a million parameters was measured. Larger networks take smaller steps.
    learning_rate = (
        round(np.clip(2 / pretrained**0.5, 1e-4, 2e-3).item(), 5) if pretrained else 0.008
    )
    iterations = 100 * math.ceil(seen / batch_size / 100)
    return Recipe(base, size, crop, batch_size, iterations, learning_rate, gpu)


def relative_sizes(images: Sequence[LabelledImage]) -> dict[str, list[float]]:
    """For each class, the shorter sides of its boxes over the longer sides of their images."""
    sizes = defaultdict(list)
    for image in images:
        for box in image.boxes:
            if image.size and not box.crowd:
                sizes[box.name].append(min(box.width, box.height) / max(image.size))
    return sizes


def _size_that_keeps_objects(images: Sequence[LabelledImage]) -> float:
    by_class = relative_sizes(images).values()
    smallest, median = np.percentile(np.concatenate(list(by_class)), [5, 50])
    of_classes = min(np.median(sizes) for sizes in by_class)
    wanted = max(_MIN_SMALLEST / smallest, _MIN_MEDIAN / median, _MIN_CLASS_MEDIAN / of_classes)
    largest = max(max(image.size) for image in images if image.size)
    return min(wanted, largest)  # enlarging adds nothing
