"""The interval model of stored format 1. It is no longer fitted, but gives what it gave."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..boxes import border_margins, edge_sizes, outwards
from ..coverage import Coverage
from ..table import BoxTable, ImageSizes


def edge_features(detections: BoxTable, image_sizes: ImageSizes) -> tuple[Tensor, Tensor]:
    """Return (N, 4, 8) features of each edge, and the box's (N, 4) sizes across the edges.

    They are a constant; the logs of the size in input pixels, of the score and of the group's
    weight; the logs, relative to the size, of the edge's std, of its spread in the group and of its
    distance from the image's border; and its predicted shift outwards. One that the model or the
    suppression does not give is constant. None depends on the original image's resolution.
    """
    columns: Any = detections.columns()
    boxes = detections.bboxes
    scales, limits = (each.index_select(0, detections.images) for each in image_sizes[:2])
    sizes = edge_sizes(boxes)
    zeros = torch.zeros_like(sizes)
    stds = columns.get("group_edge_stds", columns.get("edge_stds", sizes))
    margins = border_margins(boxes, limits).relu().minimum(sizes)
    lengths = torch.stack([stds, columns.get("group_spreads", zeros), margins], dim=2)
    weights = columns.get("group_weights", zeros + 1)
    amounts = torch.stack([sizes * scales, detections.scores[:, None] + zeros, weights], dim=2)
    logs = torch.cat([amounts + 1e-3, lengths / sizes[..., None] + 0.02], dim=2).log()
    shifts = outwards(columns.get("group_shifts", columns.get("shifts", zeros))) / sizes
    return torch.cat([zeros[..., None] + 1, logs, 10 * shifts[..., None]], dim=2), sizes


@dataclass
class LinearCalibration:
    """interval = edge ± scale * conformal quantile, with an inward and an outward scale.

    Each scale is the box's size times a log-linear function of the edge's features.
    """

    coefficients: Tensor  # (8, 2) for the inward and the outward scale
    errors: Tensor  # (n, 5) sorted residuals over their scales: of each edge, and of the worst
    rescores = upgrades = False
    merged_corrections: Any = None  # which format 1 never has

    def quantiles(self, coverage: Coverage) -> Tensor:
        """Return the (4,) conformal quantiles of the edges."""
        row = self.errors[coverage.rank(len(self.errors))]
        return row[4:].expand(4) if coverage.joint else row[:4]

    def scales(self, detections: BoxTable, image_sizes: ImageSizes) -> Tensor:
        """Return the (N, 4, 2) signed scales in pixels, towards each edge's low and high end."""
        features, sizes = edge_features(detections, image_sizes)
        coefficients = self.coefficients.to(features.device)
        # A product of broadcast terms, which autocast leaves in float32.
        shares = (features[..., None] * coefficients).sum(dim=2).exp()
        shares = torch.cat([shares[:, :2].flip(2), shares[:, 2:]], dim=1)
        return torch.cat([-shares[..., :1], shares[..., 1:]], dim=2) * sizes[..., None]

    def annotate(self, detections: BoxTable, sizes: ImageSizes, coverage: Coverage) -> BoxTable:
        """Add ``edge_intervals``. They end at the image's border, as labels do."""
        boxes, limits = detections.bboxes, sizes.limits.index_select(0, detections.images)
        quantiles = self.quantiles(coverage).to(boxes.device).unsqueeze(1)
        ends = boxes[..., None] + self.scales(detections, sizes) * quantiles
        return detections.replace(edge_intervals=ends.relu().minimum(limits[..., None]))

    def tensors(self) -> dict[str, Tensor]:
        """Return what a file stores, by name."""
        return dict(coefficients=self.coefficients, errors=self.errors)
