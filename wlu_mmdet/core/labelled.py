"""A detector's boxes on labelled images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from .bootstrap import Bootstrap
from .boxes import box_area
from .matching import COCO_IOUS, Matches, match
from .precision import average_precision
from .scenes import Appearance, Scenes, find_scenes
from .table import BoxTable, ImageSizes


@dataclass
class LabelledBoxes:
    """Candidates or detections on some images, with the ground truth of those images."""

    boxes: BoxTable  # of CPU tensors
    sizes: ImageSizes
    objects: BoxTable  # of NumPy arrays
    undefined: tuple[int, ...] = ()  # classes that the labels do not define, so cannot judge
    scenes: Scenes = None  # type: ignore[assignment]  # by default, one for each image

    def __post_init__(self) -> None:
        self.scenes = self.scenes or Scenes(np.arange(len(self)))

    def __len__(self) -> int:
        """Return the number of images."""
        return len(self.sizes.scales)

    def with_boxes(self, boxes: BoxTable) -> "LabelledBoxes":
        """Return other boxes on the same images."""
        return replace(self, boxes=boxes)

    def subset(self, images: Sequence[int] | np.ndarray) -> "LabelledBoxes":
        """Return the images with these ascending indices, numbered from 0."""
        chosen, numbers = torch.as_tensor(images), torch.full((len(self),), -1)
        numbers[chosen] = torch.arange(len(chosen))
        boxes = self.boxes.replace(images=numbers[self.boxes.images])
        objects = self.objects.replace(images=numbers.numpy()[self.objects.images])
        sizes = ImageSizes(*(values[chosen] for values in self.sizes))
        boxes, objects = boxes[boxes.images >= 0], objects[objects.images >= 0]
        scenes = self.scenes.subset(images)
        return replace(self, boxes=boxes, sizes=sizes, objects=objects, scenes=scenes)

    def with_scenes(self, names: Sequence[str], pattern: str | None = None) -> "LabelledBoxes":
        """Return a copy whose scenes are found from the images' names and objects."""
        appearance = Appearance.of(self.objects, self.sizes.limits)
        return replace(self, scenes=find_scenes(names, appearance, pattern))

    def untiled(self) -> "LabelledBoxes":
        """Return the detections on whole images. These are that, unless the images are tiles."""
        return self

    def judged(self) -> BoxTable:
        """Return the boxes of the classes that the labels define. ``rows`` index ``self.boxes``."""
        boxes = self.boxes.replace(rows=self.boxes.indices())
        if not self.undefined:
            return boxes
        return boxes[~torch.isin(boxes.labels, torch.tensor(self.undefined))]

    def match(self, ious: Sequence[float] = COCO_IOUS, area: str = "all") -> Matches:
        """Match the :meth:`judged` boxes to the objects."""
        boxes = self.judged()
        detections = boxes.replace(limits=self.sizes.limits[boxes.images])
        return match(detections.numpy(), self.objects, ious, area)

    def refuse_pre_labels(self) -> None:
        """Raise ``ValueError`` if the labels are copies of these boxes, such as pre-labels."""
        boxes, objects = self.match([0.5]).pairs()
        distances = np.abs(boxes.bboxes - objects.bboxes).max(axis=1, initial=0)
        # Some tools round to whole pixels. A good detector also comes that close, but not always.
        exact, rounded = (int((distances <= limit).sum()) for limit in (0.02, 0.501))
        if exact > len(distances) / 3 or rounded > max(0.9 * len(distances), 20):
            raise ValueError(
                f"{rounded:,} of {len(distances):,} labels are the detector's own boxes, to within "
                "half a pixel. Intervals from such pre-labels would be far too narrow. Calibrate "
                "on boxes that were drawn without this detector."
            )

    def gain_over(self, other: "LabelledBoxes") -> dict[str, float]:
        """Return the ``Bootstrap.estimate`` of the gain in mAP over other boxes, in points."""
        bootstrap, matches = Bootstrap(self.scenes, 100), self.match()
        ours, theirs = (average_precision(m, bootstrap.weights) for m in (matches, other.match()))
        return bootstrap.estimate(100 * (ours - theirs).mean(axis=1), matches.object_images)

    def mean_ap(self) -> float:
        """Return COCO's mAP, between 0 and 1."""
        return float(average_precision(self.match()).mean())


def objects_table(images: Sequence[Sequence[Mapping[str, Any]]]) -> BoxTable:
    """Return the ground truth as a table, given each image's ``instances`` as MMDetection has them.

    An instance has ``bbox`` and ``bbox_label``, and optionally ``ignore_flag`` and ``area``.
    """
    flat = [instance for instances in images for instance in instances]
    boxes = np.array([instance["bbox"] for instance in flat], float).reshape(-1, 4)
    areas = zip(flat, box_area(boxes), strict=True)
    return BoxTable(
        images=np.repeat(np.arange(len(images)), [len(instances) for instances in images]),
        bboxes=boxes,
        scores=None,
        labels=np.array([instance["bbox_label"] for instance in flat], int),
        crowd=np.array([instance.get("ignore_flag", 0) for instance in flat], bool),
        areas=np.array([instance.get("area", area) for instance, area in areas], float),
    )


def stacked(images: Sequence[Mapping[str, np.ndarray]]) -> BoxTable:
    """Return one table, given each image's columns by name."""
    columns = {name: np.concatenate([image[name] for image in images]) for name in images[0]}
    counts = [len(image["labels"]) for image in images]
    return BoxTable(np.repeat(np.arange(len(images)), counts), **columns)
