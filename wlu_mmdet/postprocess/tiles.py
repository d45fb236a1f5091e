"""Cut a large image into overlapping tiles, and merge the detections of the tiles.

A tile is an image to the detector, its post-processing and its calibration. Objects that no tile
holds whole are found in tiles of twice the size, and so on up to the whole image.
"""

import math
from itertools import product

import numpy as np
import shapely
import torch

from ..core.boxes import border_margins, box_area, box_iou, edge_sizes, intersection_area
from ..core.table import BoxTable

# These were chosen on mosaics of COCO photos. All lengths are shares of a tile's side.
_OVERLAP, _COARSE_OVERLAP = 1 / 3, 0.2  # of the smallest tiles, and of the larger ones
_AT_BORDER = 0.02  # an edge that is nearer than this to a tile's border counts as cut
_SMALL = 0.2  # a box under this size in a larger tile is seen better in a smaller one
_CUT_FACTOR, _SMALL_FACTOR = 0.4, 0.3  # for the scores and probabilities of such boxes
_SAME_IOU, _INSIDE = 0.55, 0.7  # two boxes show one object over this IoU, or share of a cut box


def tile_windows(width: int, height: int, tile: int) -> np.ndarray:
    """Return the (T, 4) corners of an image's tiles, the smallest first.

    >>> tile_windows(600, 300, 400).tolist()
    [[0, 0, 400, 300], [200, 0, 600, 300], [0, 0, 600, 300]]
    """

    def spans(length: int, size: int) -> list[tuple[int, int]]:
        step = size * (1 - (_OVERLAP if size == tile else _COARSE_OVERLAP))
        count = math.ceil(max(length - size, 0) / step) + 1
        starts = np.linspace(0, max(length - size, 0), count).round().astype(int)
        return [(start, min(start + size, length)) for start in starts]

    levels = max(math.ceil(math.log2(max(width, height) / tile)), 0) + 1
    sizes = [tile * 2**level for level in range(levels)]
    pairs = (pair for size in sizes for pair in product(spans(height, size), spans(width, size)))
    return np.array([[x1, y1, x2, y2] for (y1, y2), (x1, x2) in pairs])


def merge_tiles(detections: BoxTable, windows: np.ndarray) -> BoxTable:
    """Return one image's detections, best first, in the pixels of the whole image.

    Args:
        detections: Of CPU tensors, in the pixels of their tiles. ``images`` index ``windows``.
        windows: From :func:`tile_windows`.
    """
    frames = torch.from_numpy(windows).float()
    whole, own = frames[-1], frames[detections.images]
    sides, offsets = edge_sizes(own), own[:, [0, 1, 0, 1]]
    is_cut = (border_margins(detections.bboxes, sides) < _AT_BORDER * sides) & (own != whole)
    is_small = edge_sizes(detections.bboxes).amax(dim=1) < _SMALL * sides.amax(dim=1)
    is_small &= box_area(own) > box_area(frames[0])
    factors = torch.where(is_cut.any(dim=1), _CUT_FACTOR, 1) * torch.where(
        is_small, _SMALL_FACTOR, 1
    )
    moved = detections.replace(
        bboxes=detections.bboxes + offsets, scores=detections.scores * factors, rows=None, others=()
    )
    if moved.probabilities is not None:
        moved.probabilities = moved.probabilities * factors
    if moved.edge_stds is not None:
        moved.edge_stds = torch.where(is_cut, edge_sizes(moved.bboxes), moved.edge_stds)
    if moved.edge_intervals is not None:
        # The object may go on beyond a cut edge, so its interval reaches the image's border.
        intervals = moved.edge_intervals + offsets[..., None]
        intervals[:, :2, 0][is_cut[:, :2]] = 0
        intervals[:, 2:, 1] = torch.where(is_cut[:, 2:], whole[2:], intervals[:, 2:, 1])
        moved.edge_intervals = intervals
    if moved.size_intervals is not None:
        low, high = moved.size_intervals.unbind(2)
        longest = intervals[:, 2:, 1] - intervals[:, :2, 0]
        high = torch.where(is_cut[:, :2] | is_cut[:, 2:], longest.maximum(high), high)
        moved.size_intervals = torch.stack([low, high], dim=2)

    order = moved.scores.argsort(descending=True, stable=True)
    kept = order[_survivors(moved[order].numpy(), is_cut.any(dim=1)[order].numpy())]
    return moved[kept].replace(images=torch.zeros_like(kept))


def _survivors(detections: BoxTable, is_cut: np.ndarray) -> list[int]:
    """Apply NMS between tiles to boxes that are sorted best first. Return the rows that are kept.

    An R-tree finds the overlapping pairs, so the time is linear in the image's area.
    """
    boxes = detections.bboxes.astype(float)
    apart = boxes + 1e7 * detections.labels[:, None] * [1, 0, 1, 0]  # so that classes never meet
    shapes = shapely.box(*apart.T)
    a, b = shapely.STRtree(shapes).query(shapes)
    a, b = np.stack([a, b])[:, (a < b) & (detections.images[a] != detections.images[b])]
    is_part = is_cut[b] & (intersection_area(boxes[a], boxes[b]) > _INSIDE * box_area(boxes[b]))
    is_same = is_part | (box_iou(boxes[a], boxes[b]) > _SAME_IOU)
    suppressed: set[int] = set()
    for better, worse in sorted(zip(a[is_same].tolist(), b[is_same].tolist(), strict=True)):
        if better not in suppressed:
            suppressed.add(worse)
    return [row for row in range(len(boxes)) if row not in suppressed]
