"""The one container for boxes: a table with a row for each box of a batch or a dataset.

Working on all images at once keeps the number of waits for a GPU constant.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .boxes import Array

CALIBRATED = ("probabilities", "edge_intervals", "size_intervals")
PUBLIC = ("bboxes", "scores", "labels", "variances", "edge_stds", *CALIBRATED)  # users get these
IN_PIXELS = ("bboxes", "edge_stds", "shifts")


@dataclass
class BoxTable:
    """Candidates, detections or ground-truth objects. A column that is not known is None.

    The columns are torch tensors during prediction, and NumPy arrays during evaluation.
    Edges are in the order x1, y1, x2, y2.

    >>> table = BoxTable(np.array([0, 0]), np.zeros((2, 4)), np.array([0.9, 0.2]), np.array([3, 5]))
    >>> table[table.scores > 0.5].labels
    array([3])
    """

    images: Array  # (N,) the index of each box's image
    bboxes: Array  # (N, 4)
    scores: Array  # (N,); None for ground truth
    labels: Array  # (N,)

    # From a decoder: the cell of the output map that predicted the box.
    cells: Array = None  # (N,) numbered through all levels
    origins: Array = None  # (N, 2) the centre of the cell
    objectness: Array = None  # (N,) a factor of the score, if the head has one

    # From a Gaussian head or a variance branch.
    variances: Array = None  # (N, 4) of the encoded x, y, w, h
    edge_stds: Array = None  # (N, 4)
    shifts: Array = None  # (N, 4) the expected error of each edge

    # From fusion: (N, 4) weighted statistics of each edge, over the boxes that were fused.
    group_weights: Array = None
    group_spreads: Array = None
    group_edge_stds: Array = None
    group_shifts: Array = None

    # From a calibrator.
    edge_intervals: Array = None  # (N, 4, 2) low and high
    size_intervals: Array = None  # (N, 2, 2) low and high of the width and of the height
    probabilities: Array = None  # (N,) of being a true positive at IoU 0.5

    # For evaluation.
    limits: Array = None  # (N, 4) width, height, width and height of the box's image
    crowd: Array = None  # (N,) whether an object is a region to ignore
    areas: Array = None  # (N,) of an object's mask, or else of its box

    # The table's origin. Other fields, such as masks, stay in each image's `InstanceData`.
    rows: Array = None  # (N,) each box's position there
    others: Any = ()

    def columns(self) -> dict[str, Array]:
        """Return the columns that are present, by name."""
        return {k: v for k, v in vars(self).items() if v is not None and k != "others"}

    def require(self, name: str) -> Array:
        """Return a column, or raise ``ValueError`` if the model does not predict it."""
        if (column := getattr(self, name)) is None:
            raise missing_column(name)
        return column

    def replace(self, **columns: Any) -> "BoxTable":
        """Return a table with these columns added or replaced."""
        table = object.__new__(BoxTable)  # a fifth of the constructor's time
        table.__dict__ = vars(self) | columns
        return table

    def map(self, function: Callable[[Array], Array]) -> "BoxTable":
        """Return a table with ``function`` applied to every column."""
        return self.replace(**{name: function(column) for name, column in self.columns().items()})

    def numpy(self) -> "BoxTable":
        """Return a table of CPU tensors as a table of NumPy arrays."""
        return self.map(np.asarray)

    def __getitem__(self, rows: Array) -> "BoxTable":
        """Select rows by their indices, or by a mask."""
        if not isinstance(rows, Tensor):
            return self.map(lambda column: column[rows])
        rows = where(rows) if rows.dtype == torch.bool else rows
        # `index_select` is several times as fast as indexing.
        return self.map(
            lambda x: x[rows.numpy()] if type(x) is np.ndarray else x.index_select(0, rows)
        )

    def __len__(self) -> int:
        return len(self.images)

    @classmethod
    def cat(cls, tables: Sequence["BoxTable"]) -> "BoxTable":
        """Concatenate the columns that all tables have. Image indices are not changed."""
        parts = [table.columns() for table in tables]
        cat = torch.cat if isinstance(tables[0].images, Tensor) else np.concatenate
        names = set.intersection(*map(set, parts))
        return cls(**{"scores": None, **{name: cat([p[name] for p in parts]) for name in names}})

    # The remaining methods need torch tensors.

    def indices(self) -> Tensor:
        """Return 0, 1, ..., N - 1."""
        return torch.arange(self.scores.size(0), device=self.scores.device)

    def finite(self) -> Tensor:
        """Return the (N,) mask of rows without NaN or infinity in the box or the score."""
        return (self.bboxes * 0).sum(dim=1) + self.scores * 0 == 0  # faster than isfinite

    def best_first(self, rows: Tensor) -> Tensor:
        """Return ``rows`` sorted by image, and then by descending score. Ties keep their order."""
        by_score = self.scores.index_select(0, rows).argsort(descending=True, stable=True)
        rows = rows.index_select(0, by_score)
        return rows.index_select(0, self.images.index_select(0, rows).argsort(stable=True))

    def sorted(self) -> "BoxTable":
        """Return the table sorted by image, and then by descending score."""
        return self[self.best_first(self.indices())]

    def chunks(self, size: int = 4096) -> list["BoxTable"]:
        """Split a table that is sorted by image into parts of whole images and about this size."""
        starts = torch.searchsorted(self.images, self.images)
        lengths = (starts // size).unique_consecutive(return_counts=True)[1].tolist()
        return [self[rows] for rows in self.indices().split(lengths or [0])]

    def mirrored(self, widths: Tensor) -> "BoxTable":
        """Return candidates flipped left to right, in images of these (B,) widths."""
        columns = self.columns()
        names = columns.keys() & set(IN_PIXELS)
        swapped = {name: columns[name][:, [2, 1, 0, 3]] for name in names}
        signs = self.bboxes.new_tensor([-1, 1, -1, 1])
        starts = widths.index_select(0, self.images)[:, None] * (1 - signs) / 2
        swapped["bboxes"] = starts + swapped["bboxes"] * signs
        if "shifts" in swapped:
            swapped["shifts"] = swapped["shifts"] * signs
        return self.replace(**swapped)


def missing_column(name: str) -> ValueError:
    """Return the error for a post-processing step that needs a column which is absent."""
    return ValueError(
        f"A step of test_cfg needs `{name}`, which this model does not predict. "
        "Run `wlu upgrade`, use GaussianYOLOV3Head, or choose another `rescore` or `nms`."
    )


def where(mask: Tensor) -> Tensor:
    """Return the indices at which an (N,) mask is true."""
    return mask.nonzero().squeeze(1)


def ranks_in_groups(groups: np.ndarray) -> np.ndarray:
    """Count, for each row, the earlier rows of its group."""
    order = groups.argsort(kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - groups[order].searchsorted(groups[order])
    return ranks


def first_of_each(groups: Tensor, rows: Tensor, count: int) -> Tensor:
    """Return the first ``count`` of ``rows`` in each group, or all if ``count`` is negative.

    Args:
        groups: (N,) numbers that are not negative.
        rows: Indices into ``groups``, such that ``groups[rows]`` is sorted.
    """
    if count < 0:
        return rows
    groups = groups.index_select(0, rows)
    # A row is among the first `count` if the row `count` places earlier is of another group.
    earlier = torch.cat([groups.new_full((count,), -1), groups])[: groups.size(0)]
    return rows[groups != earlier]


class ImageSizes(NamedTuple):
    """The geometry of each image. Every field is (B, 4), in the order x, y, x, y."""

    scales: Tensor  # pixels of the network's input per pixel of the detections
    limits: Tensor  # the image's size, in pixels of the detections
    inputs: Tensor  # the image's size at the network's input, with the pipeline's padding

    @classmethod
    def of(
        cls, metas: Sequence[Mapping[str, Any]], rescale: bool, device: torch.device | str
    ) -> "ImageSizes":
        """Read MMDetection's ``img_metas``. With ``rescale``, detections are in original pixels."""
        factors = [meta.get("scale_factor", (1, 1)) if rescale else (1, 1) for meta in metas]
        scales = [[*factor[:2]] * 2 for factor in factors]
        limits = [[*meta["ori_shape" if rescale else "img_shape"][1::-1]] * 2 for meta in metas]
        inputs = [[*meta["img_shape"][1::-1]] * 2 for meta in metas]
        return cls(*torch.tensor([scales, limits, inputs], dtype=torch.float32, device=device))

    @classmethod
    def unscaled(cls, sizes: Sequence[Any]) -> "ImageSizes":
        """Describe images of these widths and heights that are not resized, as tiled ones."""
        limits = torch.tensor(np.array(sizes, np.float32)).reshape(-1, 2).repeat(1, 2)
        return cls(torch.ones_like(limits), limits, limits)

    @classmethod
    def assumed(cls, sizes: Sequence[Sequence[float]]) -> "ImageSizes":
        """Describe images of these widths and heights, for a detector whose input is unknown.

        The longer side is taken to be 640 pixels, so that no feature depends on the resolution.
        """
        limits = cls.unscaled(sizes).limits
        scales = (640 / limits.amax(dim=1, keepdim=True)).expand(-1, 4)
        return cls(scales, limits, limits * scales)
