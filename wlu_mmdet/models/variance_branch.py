"""A small network that predicts the errors of a frozen detector's edges."""

import math
from collections.abc import Sequence

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from ..core.boxes import border_margins, edge_sizes, per_edge
from ..postprocess import BoxTable

BRANCH_COLUMNS = frozenset({"edge_stds", "shifts"})
_GEOMETRY = 11  # columns of `geometry`
_LOG_SCALES = (math.log(0.002), math.log(2.0))  # as shares of the box's size


@MODELS.register_module()
class VarianceBranch(nn.Module):
    """For each edge of a candidate, a Laplace distribution of its error over the box's size.

    It reads the head's input at the candidate's cell, and the candidate's box, score and class.
    ``wlu upgrade`` adds and fits it. Training the detector does not, and makes it outdated.

    Args:
        in_channels: Of each level of the head's input.
    """

    def __init__(self, in_channels: Sequence[int], num_classes: int, channels: int = 48) -> None:
        super().__init__()
        self.levels = nn.ModuleList(nn.Linear(count, channels) for count in in_channels)
        self.classes = nn.Embedding(num_classes, channels)
        self.geometry = nn.Linear(_GEOMETRY, channels)
        self.layers = nn.Sequential(
            nn.ReLU(inplace=True),
            nn.Linear(channels, channels),
            nn.ReLU(inplace=True),
            nn.Linear(channels, 8),
        )
        nn.init.zeros_(self.classes.weight)
        self.requires_grad_(False)

    def settings(self) -> dict:
        """Return the config that builds a branch of this shape."""
        in_channels = [level.in_features for level in self.levels]
        classes = self.classes.num_embeddings
        return dict(type="VarianceBranch", in_channels=in_channels, num_classes=classes)

    def forward(
        self, features: Sequence[Tensor], candidates: BoxTable, extents: Tensor
    ) -> BoxTable:
        """Add ``edge_stds``, and ``shifts`` that would correct each edge, in input pixels.

        Args:
            extents: (B, 4) each image's width, height, width and height.
        """
        maps = zip(self.levels, features, strict=True)
        cells = torch.cat([level(x.float().flatten(2).transpose(1, 2)) for level, x in maps], dim=1)
        seen = cells.flatten(0, 1).index_select(
            0, candidates.images * cells.size(1) + candidates.require("cells")
        )
        shifts, scales = self.distribution(seen, geometry(candidates, extents), candidates.labels)
        sizes = edge_sizes(candidates.bboxes)
        return candidates.replace(
            shifts=shifts * sizes,
            edge_stds=scales * sizes * math.sqrt(2),
            head_stds=candidates.edge_stds,
        )

    def distribution(self, seen: Tensor, geometry: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return (N, 4) locations and scales, given what ``levels`` made of the features."""
        outputs = self.layers(self.classes(labels).add_(seen).add_(self.geometry(geometry))).float()
        # The constants start an unfitted branch near typical errors.
        return 0.1 * outputs[:, :4], (outputs[:, 4:] - 2.5).clamp(*_LOG_SCALES).exp()


def geometry(candidates: BoxTable, extents: Tensor) -> Tensor:
    """Describe each box's size, its place about its cell and in the image, and its score."""
    boxes = candidates.bboxes
    sizes = edge_sizes(boxes).clamp(1, 1e4)
    margins = (border_margins(boxes, extents.index_select(0, candidates.images)) / sizes * 4).tanh()
    offsets = ((boxes - per_edge(candidates.require("origins"))) / sizes).clamp(-2, 2)
    amounts = torch.cat([sizes[:, :2], candidates.scores.clamp(min=1e-4).unsqueeze(1)], dim=1)
    return torch.cat([margins, offsets, amounts.log()], dim=1)
