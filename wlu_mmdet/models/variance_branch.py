"""The network that releases 0.1.0 and 0.2.0 added to a detector. It is no longer fitted."""

import math
from collections.abc import Sequence

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from ..core.boxes import border_margins, edge_sizes, per_edge
from ..postprocess import BoxTable

BRANCH_COLUMNS = frozenset({"edge_stds", "shifts"})
_GEOMETRY = 11  # the number of columns that `geometry` returns
_LOG_SCALES = (math.log(0.002), math.log(2.0))  # the range of ln(Laplace scale / box size)


@MODELS.register_module()
class VarianceBranch(nn.Module):
    """Predicts a Laplace distribution of residual / box size for each edge of a candidate.

    The inputs are the head's input features at the candidate's cell, and the candidate's box, score
    and class.

    Args:
        in_channels: The number of channels of each level of the head's input.
        num_classes: The detector's number of classes.
        channels: The width of the hidden layers.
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
        self.requires_grad_(False)

    def settings(self) -> dict:
        """Return the config that builds a branch of this shape."""
        in_channels = [level.in_features for level in self.levels]
        classes = self.classes.num_embeddings
        return dict(type="VarianceBranch", in_channels=in_channels, num_classes=classes)

    def forward(
        self, features: Sequence[Tensor], candidates: BoxTable, extents: Tensor
    ) -> BoxTable:
        """Predict the uncertainty of each candidate's edges.

        Args:
            features: (B, C, H, W) the head's input on each level.
            candidates: N boxes with ``cells`` and ``origins``.
            extents: (B, 4) each image's width, height, width and height.

        Returns:
            The candidates with (N, 4) ``edge_stds`` and ``shifts``, the expected residuals, in
            input pixels.
        """
        maps = zip(self.levels, features, strict=True)
        cells = torch.cat([level(x.float().flatten(2).transpose(1, 2)) for level, x in maps], dim=1)
        cell_features = cells.flatten(0, 1).index_select(
            0, candidates.images * cells.size(1) + candidates.require("cells")
        )
        box_features = geometry(candidates, extents)
        hidden = (
            self.classes(candidates.labels).add_(cell_features).add_(self.geometry(box_features))
        )
        outputs, sizes = self.layers(hidden).float(), edge_sizes(candidates.bboxes)
        scales = (outputs[:, 4:] - 2.5).clamp(*_LOG_SCALES).exp()
        return candidates.replace(
            shifts=0.1 * outputs[:, :4] * sizes, edge_stds=scales * sizes * math.sqrt(2)
        )


def geometry(candidates: BoxTable, extents: Tensor) -> Tensor:
    """Return (N, 11) features of the candidates, given (B, 4) image sizes as w, h, w, h.

    The columns are 4 distances to the image border and 4 edge offsets from the cell's centre, both
    relative to the box size, and the logarithms of the width, the height and the score.
    """
    boxes = candidates.bboxes
    sizes = edge_sizes(boxes).clamp(1, 1e4)
    margins = (border_margins(boxes, extents.index_select(0, candidates.images)) / sizes * 4).tanh()
    offsets = ((boxes - per_edge(candidates.require("origins"))) / sizes).clamp(-2, 2)
    scores = candidates.scores.clamp(min=1e-4).unsqueeze(1)
    size_and_score = torch.cat([sizes[:, :2], scores], dim=1)
    return torch.cat([margins, offsets, size_and_score.log()], dim=1)
