"""Decide whether an upgrade should detect in tiles, and how many images its tiles allow."""

import math
from collections.abc import Callable

import numpy as np
from mmengine.dataset import BaseDataset

from ...core.labelled import LabelledBoxes
from ...postprocess.tiles import tile_windows
from .result import sample_images

_MIN_IMAGES = 8  # of a trial, however many tiles they have
_MIN_GAIN = 1.0  # in points of mAP, as tiles take many times as long


def rows_within(
    images: BaseDataset, rows: list[int], tile: int, budget: float, least: int
) -> list[int]:
    """Return a sample of ``rows`` that has about ``budget`` tiles, from ``least`` images up."""
    tiles = np.mean([len(tile_windows(*size, tile)) for size in image_sizes(images, rows[:50])])
    return [rows[i] for i in sample_images(len(rows), max(math.ceil(budget / tiles), least), "")[0]]


def try_tiles(
    images: BaseDataset,
    rows: list[int],
    detect: Callable[[list[int], int], LabelledBoxes],
    notes: list[str],
) -> int:
    """Return the size of the network's input if tiles of that size clearly raise mAP, and else 0.

    Args:
        detect: Returns the detections on whole images, given their rows and a tile size or 0.
        notes: Gets a sentence, if the images are large enough for a trial.
    """
    tile = int(detect(rows[:1], 0).sizes.inputs.max())
    if np.median(np.max(image_sizes(images, rows), axis=1)) <= 2 * tile:
        return 0
    rows = rows_within(images, rows, tile, len(rows) / 2, _MIN_IMAGES)
    gain = detect(rows, tile).gain_over(detect(rows, 0))
    helps = gain["value"] > np.maximum(_MIN_GAIN, 1.5 * gain["standard_error"])
    verdict = "kept" if helps else "left out, as that is not a clear gain"
    notes.append(f"Tiles of {tile} px: {gain['value']:+.2f} mAP on {len(rows)} images; {verdict}.")
    return tile if helps else 0


def image_sizes(images: BaseDataset, rows: list[int]) -> list[tuple[int, int]]:
    """Return the width and height of the images at ``rows``."""
    return [(info["width"], info["height"]) for info in map(images.get_data_info, rows)]
