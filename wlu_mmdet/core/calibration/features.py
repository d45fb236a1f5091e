"""What a detection, its group and its neighbours say about it. No feature of the network is read.

A detection has six measures: its edges x1, y1, x2, y2, its width and its height. No feature
depends on the original image's resolution.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..boxes import border_margins, edge_sizes, outwards
from ..table import BoxTable, ImageSizes

MEASURES = ("x1", "y1", "x2", "y2", "width", "height")
_NEIGHBOURS = 64  # an image's best detections; so time is linear in crowded ones


class Features(NamedTuple):
    boxes: Tensor  # (N, F), of which the first is the score's logit
    measures: Tensor  # (N, 6, G)
    sizes: Tensor  # (N, 6) the box's size along each measure, in pixels


def features_of(detections: BoxTable, image_sizes: ImageSizes) -> Features:
    """Describe detections that are sorted by image, and then best first."""
    columns, corners = detections.columns(), detections.bboxes.float()
    scales, limits = (each.index_select(0, detections.images) for each in image_sizes[:2])
    sizes, scores = edge_sizes(corners).clamp(min=1e-3), detections.scores.clamp(1e-5, 1 - 1e-5)
    context, disagreements = _neighbourhood(detections, corners, sizes, image_sizes.scales.size(0))

    # A column that the model or the suppression does not give is left out.
    stds = columns.get("group_edge_stds", columns.get("edge_stds"))
    shifts = columns.get("group_shifts", columns.get("shifts"))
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
    """Return (N, 15) features, and (N, 4) how far the overlapping boxes' edges lie from its own."""
    images, index = detections.images, detections.indices()
    counts = images.new_zeros(batch_size).scatter_add(0, images, torch.ones_like(images))
    ends = counts.cumsum(0).index_select(0, images)[:, None]
    rows = ends - counts.index_select(0, images)[:, None]
    rows = rows + torch.arange(_NEIGHBOURS, device=images.device)  # (N, K)
    is_other = (rows < ends) & (rows != index[:, None])
    rows = rows.minimum(ends - 1)

    areas, labels = sizes[:, 0] * sizes[:, 1], detections.labels.float()
    table = torch.cat([corners.T, torch.stack([areas, detections.scores.float(), labels])])
    others = table.index_select(1, rows.flatten()).view(7, -1, _NEIGHBOURS)  # (7, N, K)
    own = table[..., None]
    shared = (others[2:4].minimum(own[2:4]) - others[:2].maximum(own[:2])).relu()
    shared = shared[0] * shared[1] * is_other
    ious, inside, holds = (
        shared / (own[4] + others[4] - shared),
        shared / own[4],
        shared / others[4],
    )
    scores, better = others[5] * is_other, (rows < index[:, None]).float()
    same = (others[6] == own[6]).float()
    above, of_class, close = same * better, same * scores, ious * ious
    largest = [
        *(ious * above, close * of_class * better, inside * of_class * better),
        *(holds * of_class * better, holds * of_class * (1 - better), of_class),
        *(close * (scores - of_class), ious * (better - above), inside * (scores - of_class)),
    ]
    weights = close * of_class
    totals = [close * above, weights, holds * of_class, above, of_class, scores]
    context = torch.cat([torch.stack(largest).amax(dim=2), torch.stack(totals).sum(dim=2).log1p()])
    offsets = ((others[:4] - own[:4]) * weights).sum(dim=2)
    return context.T, (offsets / (weights.sum(dim=1) + own[5, :, 0] + 1e-6)).T
