"""The boxes of a whole batch, as one table.

Working on the batch at once keeps the number of waits for a GPU constant, and plain tensors are
several times faster to index than ``InstanceData``.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch
from mmengine.structures import InstanceData
from torch import Tensor

# The columns that users get.
CALIBRATED = ("probabilities", "edge_intervals", "size_intervals")
PUBLIC = ("bboxes", "scores", "labels", "variances", "edge_stds", *CALIBRATED)
IN_PIXELS = ("bboxes", "edge_stds", "shifts")
_EDGES = (*IN_PIXELS, "head_stds")


@dataclass
class BoxTable:
    """Candidates or detections, one to a row. Edges are in the order x1, y1, x2, y2."""

    images: Tensor  # (N,) the index in the batch
    bboxes: Tensor  # (N, 4)
    scores: Tensor  # (N,)
    labels: Tensor  # (N,)

    # From a decoder: the cell that predicted the box.
    cells: Tensor | None = None  # (N,) numbered through the levels
    origins: Tensor | None = None  # (N, 2) its centre
    objectness: Tensor | None = None  # (N,) its part of the score, if the head has one

    # From a Gaussian head or a variance branch.
    variances: Tensor | None = None  # (N, 4) of the encoded x, y, w, h
    edge_stds: Tensor | None = None  # (N, 4)
    shifts: Tensor | None = None  # (N, 4) the error to expect of each edge
    head_stds: Tensor | None = None  # (N, 4) a Gaussian head's own, where a branch replaced them

    # From fusion: (N, 4) weighted statistics of each edge, over the boxes of its group.
    group_weights: Tensor | None = None
    group_spreads: Tensor | None = None
    group_edge_stds: Tensor | None = None
    group_shifts: Tensor | None = None

    # From a calibration.
    edge_intervals: Tensor | None = None  # (N, 4, 2) low and high
    size_intervals: Tensor | None = None  # (N, 2, 2) of the width and the height
    probabilities: Tensor | None = None  # (N,) of matching an object at IoU 0.5

    # Any other field, such as masks, stays in its image's instances until the end.
    others: Sequence[InstanceData] = ()
    rows: Tensor | None = None  # (N,) in those

    def columns(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def require(self, name: str) -> Tensor:
        """Return a column of uncertainty, or raise ``ValueError`` if the model predicts none."""
        if (column := getattr(self, name)) is None:
            raise missing_column(name)
        return column

    def replace(self, **columns: Any) -> "BoxTable":
        return BoxTable(**vars(self) | columns)

    def map(self, change: Callable[[Tensor], Tensor]) -> "BoxTable":
        return self.replace(**{name: change(column) for name, column in self.columns().items()})

    def __getitem__(self, rows: Tensor) -> "BoxTable":
        """Take rows by their indices, or by a mask."""
        rows = where(rows) if rows.dtype == torch.bool else rows
        return self.map(lambda column: column.index_select(0, rows))

    def indices(self) -> Tensor:
        return torch.arange(self.scores.size(0), device=self.scores.device)

    def finite(self) -> Tensor:
        """Mark the rows without a NaN or an infinity in their box or score."""
        return (self.bboxes * 0).sum(dim=1) + self.scores * 0 == 0  # faster than isfinite

    def best_first(self, rows: Tensor) -> Tensor:
        """Order ``rows`` by image, then by falling score. Ties keep their order."""
        by_score = self.scores.index_select(0, rows).argsort(descending=True, stable=True)
        rows = rows.index_select(0, by_score)
        return rows.index_select(0, self.images.index_select(0, rows).argsort(stable=True))

    def by_images(self, count: int) -> list["BoxTable"]:
        """Split rows that are sorted by image into parts of so many images, to bound memory."""
        lengths = (self.images // count).unique_consecutive(return_counts=True)[1].tolist()
        return [self[rows] for rows in self.indices().split(lengths or [0])]

    def mirrored(self, widths: Tensor) -> "BoxTable":
        """Flip candidates left to right, in images of these (B,) widths."""
        edges = [2, 1, 0, 3]
        swapped = {
            name: column[:, edges] for name, column in self.columns().items() if name in _EDGES
        }
        signs = self.bboxes.new_tensor([-1, 1, -1, 1])
        starts = widths.index_select(0, self.images)[:, None] * (1 - signs) / 2
        swapped["bboxes"] = starts + swapped["bboxes"] * signs
        if "shifts" in swapped:
            swapped["shifts"] = swapped["shifts"] * signs
        return self.replace(**swapped)

    @classmethod
    def cat(cls, tables: Sequence["BoxTable"]) -> "BoxTable":
        """Join the columns of several tables. Image numbers stay as they are."""
        parts = [table.columns() for table in tables]
        columns: dict[str, Any] = {name: torch.cat([p[name] for p in parts]) for name in parts[0]}
        return cls(**columns)

    @classmethod
    def from_instances(cls, batch: Sequence[InstanceData]) -> "BoxTable":
        tables = []
        for image, instances in enumerate(batch):
            own = {name: instances[name] for name in _FROM_INSTANCES if name in instances}
            own["bboxes"] = getattr(own["bboxes"], "tensor", own["bboxes"])  # HorizontalBoxes
            rows = torch.arange(len(instances), device=own["scores"].device)
            tables.append(cls(torch.full_like(rows, image), **own, rows=rows))
        return (cls.cat(tables) if len(tables) > 1 else tables[0]).replace(others=batch)

    def to_instances(self, batch_size: int, names: Sequence[str] = PUBLIC) -> list[InstanceData]:
        """Split rows that are sorted by image."""
        bounds = torch.arange(batch_size + 1, device=self.images.device)
        counts = torch.searchsorted(self.images, bounds).diff().tolist()
        columns = self.columns()
        parts = {name: columns[name].split(counts) for name in (*names, "rows") if name in columns}
        rows, batch = parts.pop("rows", ()), []
        for image in range(batch_size):
            own = {name: part[image] for name, part in parts.items()}
            source = self.others[image] if self.others else _NOTHING
            if others := {k: v for k, v in source.items() if k not in _FROM_INSTANCES}:
                own.update(_instances(others)[rows[image].cpu()].items())
            batch.append(_instances(own, source.metainfo))
        return batch


_NOTHING = InstanceData()
_FROM_INSTANCES = [
    field.name
    for field in fields(BoxTable)
    if field.name in PUBLIC or field.name.startswith("group_")
]


def _instances(columns: Mapping[str, Any], metainfo: dict | None = None) -> InstanceData:
    """Skip the constructor's checks of each field's length, which take most of its time."""
    instances = InstanceData(metainfo=metainfo or None)
    for name, values in columns.items():
        instances.set_field(values, name)
    return instances


def missing_column(name: str) -> ValueError:
    return ValueError(
        f"A step of test_cfg needs `{name}`, which this model does not predict. "
        "Run `wlu upgrade`, use GaussianYOLOV3Head, or choose another `rescore` or `nms`."
    )


def where(mask: Tensor) -> Tensor:
    return mask.nonzero().squeeze(1)


def first_of_each(groups: Tensor, rows: Tensor, count: int) -> Tensor:
    """Keep the first ``count`` of ``rows`` in each group, or all if ``count`` is negative.

    ``groups[rows]`` must be sorted and not negative.
    """
    if count < 0:
        return rows
    groups = groups.index_select(0, rows)
    count_earlier = torch.cat([groups.new_full((count,), -1), groups])[: groups.size(0)]
    return rows[groups != count_earlier]


class ImageSizes(NamedTuple):
    """The pixels in which each image's detections are wanted. All are (B, 4), as x, y, x, y."""

    scales: Tensor  # input pixels per such pixel
    limits: Tensor  # the image's size in such pixels
    inputs: Tensor  # its size at the input, with any padding that the pipeline added

    @classmethod
    def of(
        cls, metas: Sequence[Mapping[str, Any]], rescale: bool, device: torch.device | str
    ) -> "ImageSizes":
        """Take the original images' pixels if ``rescale``, else those of the network's inputs."""
        factors = [meta.get("scale_factor", (1, 1)) if rescale else (1, 1) for meta in metas]
        scales = [[*factor[:2]] * 2 for factor in factors]
        limits = [[*meta["ori_shape" if rescale else "img_shape"][1::-1]] * 2 for meta in metas]
        inputs = [[*meta["img_shape"][1::-1]] * 2 for meta in metas]
        return cls(*torch.tensor([scales, limits, inputs], dtype=torch.float32, device=device))
