"""Choose a model, an input size and a schedule for a dataset and a device."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...datasets.labels import LabelledImage

# Lower bounds on the shorter sides of boxes, in input pixels: for their median, the median of each
# class, and their 5th percentile. The finest feature level has a stride of 8.
_MIN_MEDIAN, _MIN_CLASS_MEDIAN, _MIN_SMALLEST = 16, 12, 8


@dataclass
class Recipe:
    """The training settings that ``wlu init`` writes into a config."""

    base: str  # the name of a shipped config
    size: int  # the longer side of the input
    crop: int | None  # the side of the training crops, if whole images would cost too much
    batch_size: int
    iterations: int
    learning_rate: float
    gpu: bool

    @property
    def warm_up(self) -> int:
        """The number of warm-up iterations."""
        return int(np.clip(self.iterations // 20, 2, 1000))


def choose_recipe(
    images: Sequence[LabelledImage], gpu: bool, pretrained: int | None = None
) -> Recipe:
    """Choose the settings: COCO-pretrained Darknet-53 on a GPU, or a small new network on a CPU.

    Args:
        images: The training images, with their boxes.
        gpu: Whether a GPU will train.
        pretrained: The number of parameters of the model to fine-tune, if the user gave one.

    Returns:
        Settings whose input size keeps small objects detectable.
    """
    min_size, max_size = (416, 832) if gpu else (320 if pretrained else 256, 512)
    size = max(min_size, 32 * math.ceil(_size_that_keeps_objects(images) / 32))
    crop = max_size if size > max_size else None
    if gpu:
        base, batch_size, pretrained = "yolo_wlu_d53_416_finetune", 8, pretrained or 62_000_000
        samples = np.clip(60 * len(images), 12_000, 1_000_000)
    else:
        base, batch_size = "yolo_wlu_tiny", 4
        samples = np.clip(36 * len(images), 4_000, 60_000)
    # 2e-3 was measured for a million parameters. It is scaled by 1 / sqrt(parameters).
    learning_rate = (
        round(np.clip(2 / pretrained**0.5, 1e-4, 2e-3).item(), 5) if pretrained else 0.008
    )
    iterations = 100 * math.ceil(samples / batch_size / 100)
    return Recipe(base, size, crop, batch_size, iterations, learning_rate, gpu)


def relative_sizes(images: Sequence[LabelledImage]) -> dict[str, list[float]]:
    """Return, by class name, each box's shorter side divided by its image's longer side."""
    sizes = defaultdict(list)
    for image in images:
        for box in image.boxes:
            if image.size and not box.crowd:
                sizes[box.name].append(min(box.width, box.height) / max(image.size))
    return sizes


def _size_that_keeps_objects(images: Sequence[LabelledImage]) -> float:
    by_class = relative_sizes(images).values()
    smallest, median = np.percentile(np.concatenate(list(by_class)), [5, 50])
    class_median = min(np.median(sizes) for sizes in by_class)
    needed = max(_MIN_SMALLEST / smallest, _MIN_MEDIAN / median, _MIN_CLASS_MEDIAN / class_median)
    largest = max(max(image.size) for image in images if image.size)
    return min(needed, largest)  # upscaling an image adds no detail
