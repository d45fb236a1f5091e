"""Run a detector on the tiles of large images, and keep the tiles' labels for calibration."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice
from typing import Any

import numpy as np
import torch

from ..core.boxes import box_area
from ..core.calibration.calibrator import Calibrator
from ..core.labelled import LabelledBoxes
from ..core.scenes import Scenes
from ..core.table import BoxTable, ImageSizes
from ..datasets.image_pipeline import ImagePipeline
from ..models.sources import Batch
from ..postprocess.tiles import merge_tiles
from .inference import Network

_MIN_TILE = 32
_MIN_VISIBLE = 0.3  # an object with less of its area in a tile counts neither way there


def tile_size(asked: int | None, calibrator: Calibrator | None) -> int:
    """Return the side of the tiles: as asked, or else as calibrated. 0 means whole images."""
    if asked is None:
        return calibrator.tile if calibrator else 0
    if asked and asked < _MIN_TILE:
        raise ValueError(f"A tile has at least {_MIN_TILE} pixels, not {asked}. 0 turns tiles off.")
    return asked


def run_on_tiles(
    network: Network,
    pipeline: ImagePipeline,
    pixels: np.ndarray,
    windows: np.ndarray,
    run: Callable[[Batch], BoxTable],
    batch_size: int = 4,
) -> tuple[BoxTable, ImageSizes]:
    """Apply ``run`` to each tile of a loaded image. Only one batch of tiles is held at a time.

    Returns:
        The boxes on the CPU, whose ``images`` index ``windows``; and the sizes of the tiles.
    """
    crops = (pixels[y1:y2, x1:x2] for x1, y1, x2, y2 in windows)
    loaded = (dict(img=each, ori_shape=each.shape[:2], img_shape=each.shape[:2]) for each in crops)
    results = []
    # Padding changes a network's outputs, so only tiles of one shape share a batch.
    for _, same in groupby(map(pipeline.transform, loaded), lambda each: each["img"].shape):
        while prepared := list(islice(same, batch_size)):
            batch = network.batch_of(prepared)
            results.append((run(batch), batch.sizes))
    return joined(results)


def joined(parts: Sequence[tuple[BoxTable, ImageSizes]]) -> tuple[BoxTable, ImageSizes]:
    """Return the boxes and sizes of several batches as those of one, on the CPU."""
    tables, seen = [], 0
    for boxes, sizes in parts:
        tables.append(boxes.replace(images=boxes.images + seen, rows=None).map(torch.Tensor.cpu))
        seen += len(sizes.scales)
    columns = zip(*(sizes for _, sizes in parts), strict=True)
    return BoxTable.cat(tables), ImageSizes(*(torch.cat(column).cpu() for column in columns))


@dataclass
class LabelledTiles(LabelledBoxes):
    """Boxes and labels in which each tile is an image."""

    windows: Sequence[np.ndarray] = ()  # of each whole image
    whole: Any = None  # the `LabelledBoxes` of the whole images, whose boxes are unused

    @classmethod
    def of(
        cls, whole: LabelledBoxes, sizes: ImageSizes, windows: list[np.ndarray]
    ) -> "LabelledTiles":
        """Cut the labels of ``whole``, whose ``boxes`` are those of the tiles, into the tiles."""
        parts: list[BoxTable] = []
        for image, frames in enumerate(windows):
            objects = whole.objects[whole.objects.images == image]
            for frame in frames:
                starts, ends = np.tile(frame[:2], 2), np.tile(frame[2:], 2)
                inside = objects.replace(bboxes=objects.bboxes.clip(starts, ends) - starts)
                visible = box_area(inside.bboxes) / box_area(objects.bboxes).clip(min=1e-9)
                inside.images = np.full(len(inside), len(parts))
                inside.crowd = inside.crowd | (visible < _MIN_VISIBLE)
                parts.append(inside[visible > 0])
        scenes = Scenes(whole.scenes.ids.repeat([*map(len, windows)]), whole.scenes.how)
        return cls(whole.boxes, sizes, BoxTable.cat(parts), whole.undefined, scenes, windows, whole)

    def untiled(self) -> LabelledBoxes:
        boxes, first, parts = self.boxes.sorted(), 0, []
        for image, frames in enumerate(self.windows):
            bounds = torch.searchsorted(boxes.images, torch.tensor([first, first + len(frames)]))
            own = boxes[torch.arange(*bounds)]
            merged = merge_tiles(own.replace(images=own.images - first), frames)
            parts.append(merged.replace(images=merged.images + image))
            first += len(frames)
        return replace(self.whole, boxes=BoxTable.cat(parts))
