"""The features of a detection: its score, geometry, fused group and neighbouring detections.

No feature needs the network's feature maps, or depends on the resolution of the original image.
The order of the features is part of the stored format.
A detection has six measures that get an interval: the edges x1, y1, x2, y2, the width and height.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..boxes import EDGES, border_margins, edge_sizes, intersection_area, outwards
from ..table import BoxTable, ImageSizes

MEASURES = (*EDGES, "width", "height")
_NEIGHBOURS = 64  # a detection is compared with its image's best 64 alone, so time stays linear


class Features(NamedTuple):
    """The inputs of the calibrator's networks, for N detections."""

    boxes: Tensor  # (N, F) of the whole box; the first is the logit of the score
    measures: Tensor  # (N, 6, G) of each measure
    sizes: Tensor  # (N, 6) the box's size along each measure, in pixels


def features_of(detections: BoxTable, image_sizes: ImageSizes) -> Features:
    """Return the features of detections that are sorted by image, then by descending score."""
    columns, corners = detections.columns(), detections.bboxes.float()
    scales, limits = (each.index_select(0, detections.images) for each in image_sizes[:2])
    sizes, scores = edge_sizes(corners).clamp(min=1e-3), detections.scores.clamp(1e-5, 1 - 1e-5)
    context, disagreements = _neighbourhood(detections, corners, sizes, image_sizes.scales.size(0))

    # A column that the model or the suppression does not give is left out.
    stds = columns.get("group_edge_stds", columns.get("edge_stds"))
    shifts = columns.get("group_shifts", columns.get("shifts"))
    # For each edge, `lengths` are distances and `moves` signed offsets, both taken relative to the
    # box's size. `amounts` are its input size, its share of the image and its group's weight.
    lengths = [border_margins(corners, limits).relu().minimum(sizes), disagreements.abs()]
    lengths += [each for each in (stds, detections.group_spreads) if each is not None]
    moves = [disagreements, *([] if shifts is None else [shifts])]
    amounts = [sizes * scales, sizes / limits]
    if detections.group_weights is not None:
        amounts.append(detections.group_weights / scores[:, None])
    edges = torch.cat(  # (N, 4, G)
        [
            (torch.stack(lengths, dim=2) / sizes[..., None] + 0.01).log(),
            (torch.stack(amounts, dim=2) + 1e-3).log(),
            outwards(torch.stack(moves, dim=2)) / sizes[..., None],
        ],
        dim=2,
    )
    pairs = (edges[:, :2] + edges[:, 2:]) / 2  # a size is made of two edges
    logits = (scores / (1 - scores)).log()
    own = [logits[:, None], scores[:, None], pairs.flatten(1), context]
    if detections.objectness is not None:
        own.append(torch.stack([detections.objectness, scores / detections.objectness], 1).sqrt())
    measures = torch.cat([edges, pairs], dim=1)
    return Features(torch.cat(own, dim=1), measures, torch.cat([sizes, sizes[:, :2]], dim=1))


def _neighbourhood(
    detections: BoxTable, corners: Tensor, sizes: Tensor, batch_size: int
) -> tuple[Tensor, Tensor]:
    """Compare each detection with the best detections of its image.

    Returns:
        (N, 15) maxima and sums of overlaps, weighted by the neighbours' scores, classes and ranks;
        and (N, 4) the mean offset of each edge to the same edge of overlapping boxes of its class.
    """
    images, index = detections.images, detections.indices()
    counts = images.new_zeros(batch_size).scatter_add(0, images, torch.ones_like(images))
    ends = counts.cumsum(0).index_select(0, images)[:, None]
    rows = ends - counts.index_select(0, images)[:, None]
    rows = rows + torch.arange(_NEIGHBOURS, device=images.device)  # (N, K)
    is_other = (rows < ends) & (rows != index[:, None])
    rows = rows.minimum(ends - 1)

    # The seven rows are x1, y1, x2, y2, the area, the score and the label.
    areas, labels = sizes[:, 0] * sizes[:, 1], detections.labels.float()
    table = torch.cat([corners.T, torch.stack([areas, detections.scores.float(), labels])])
    others = table.index_select(1, rows.flatten()).view(7, -1, _NEIGHBOURS)  # (7, N, K)
    own = table[..., None]
    shared = intersection_area(others[:4].permute(1, 2, 0), corners[:, None]) * is_other
    # The IoU, the share of the box that lies in the neighbour, and the reverse.
    ious, inside, holds = (
        shared / (own[4] + others[4] - shared),
        shared / own[4],
        shared / others[4],
    )
    scores, better = others[5] * is_other, (rows < index[:, None]).float()
    same = (others[6] == own[6]).float()
    # `above`: a better box of the same class. `of_class`: the score of any box of that class.
    above, of_class, close = same * better, same * scores, ious * ious
    largest = [
        ious * above,  # is it a duplicate of a better box?
        close * of_class * better,  # the same, weighted by that box's score
        inside * of_class * better,  # is it a part of a better box?
        holds * of_class * better,  # does it contain a better box?
        holds * of_class * (1 - better),  # or a worse one?
        of_class,  # the best other score of its class
        close * (scores - of_class),  # is the same object detected as another class?
        ious * (better - above),  # and with a better score?
        inside * (scores - of_class),  # does it lie in a box of another class?
    ]
    weights = close * of_class
    totals = [close * above, weights, holds * of_class, above, of_class, scores]
    context = torch.cat([torch.stack(largest).amax(dim=2), torch.stack(totals).sum(dim=2).log1p()])
    offsets = ((others[:4] - own[:4]) * weights).sum(dim=2)
    return context.T, (offsets / (weights.sum(dim=1) + own[5, :, 0] + 1e-6)).T
