"""The boxes of a whole batch, as a dict of tensors with one row per box.

``images`` holds each box's index in the batch. Working on the batch at once keeps the number of
waits for a GPU constant, and a plain dict is several times faster to index than ``InstanceData``.
"""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from mmengine.structures import InstanceData
from torch import Tensor

Fields = dict[str, Tensor]

# What detections can carry. Steps hand each other more.
PUBLIC = ("bboxes", "scores", "labels", "variances", "edge_stds", "edge_intervals")


class Frames(NamedTuple):
    """The pixels in which each image's detections are wanted. All are (B, 4), as x, y, x, y."""

    scales: Tensor  # input pixels per such pixel
    limits: Tensor  # the image's size in such pixels
    inputs: Tensor  # its size at the input, with any padding that the pipeline added

    @classmethod
    def of(
        cls, metas: Sequence[Mapping[str, Any]], rescale: bool, device: torch.device | str
    ) -> "Frames":
        """Take the original images' frames if ``rescale``, else those of the network's inputs."""
        scales = [[*meta["scale_factor"][:2]] * 2 if rescale else [1] * 4 for meta in metas]
        limits = [[*meta["ori_shape" if rescale else "img_shape"][1::-1]] * 2 for meta in metas]
        inputs = [[*meta["img_shape"][1::-1]] * 2 for meta in metas]
        return cls(*torch.tensor([scales, limits, inputs], dtype=torch.float32, device=device))


def take(found: Fields, rows: Tensor) -> Fields:
    return {name: values.index_select(0, rows) for name, values in found.items()}


def every_row(found: Fields) -> Tensor:
    return torch.arange(found["scores"].size(0), device=found["scores"].device)


def where(mask: Tensor) -> Tensor:
    return mask.nonzero().squeeze(1)


def finite(found: Fields) -> Tensor:
    """Mark the rows without a NaN or an infinity in their box or score."""
    return (found["bboxes"] * 0).sum(dim=1) + found["scores"] * 0 == 0  # faster than isfinite


def best_first(found: Fields, rows: Tensor) -> Tensor:
    """Order ``rows`` by image, then by falling score. Ties keep their order."""
    order = found["scores"].index_select(0, rows).argsort(descending=True, stable=True)
    rows = rows.index_select(0, order)
    if "images" not in found:
        return rows
    return rows.index_select(0, found["images"].index_select(0, rows).argsort(stable=True))


def first_of_each(groups: Tensor, rows: Tensor, count: int) -> Tensor:
    """Keep the first ``count`` of ``rows`` in each group, or all if ``count`` is negative.

    ``groups[rows]`` must be sorted and not negative.
    """
    if count < 0:
        return rows
    groups = groups.index_select(0, rows)
    count_earlier = torch.cat([groups.new_full((count,), -1), groups])[: groups.size(0)]
    return rows[groups != count_earlier]


def require_fields(needed: Iterable[str], present: Container[str]) -> None:
    """Raise ``ValueError`` if a kind of uncertainty is needed, but not predicted."""
    for name in needed:
        if name and name not in present:
            raise ValueError(
                f"A step of test_cfg needs `{name}`, which this model does not predict. "
                "Run `wlu upgrade`, use GaussianYOLOV3Head, or choose another `rescore` or `nms`."
            )


def by_image(found: Fields, batch_size: int) -> list[InstanceData]:
    """Split rows that are sorted by image."""
    bounds = torch.arange(batch_size + 1, device=found["images"].device)
    counts = torch.searchsorted(found["images"], bounds).diff().tolist()
    parts = {name: found[name].split(counts) for name in PUBLIC if name in found}
    return [_instances({name: parts[name][i] for name in parts}) for i in range(batch_size)]


def on_instances(step: Callable[[Fields], Fields], instances: InstanceData) -> InstanceData:
    """Run a step on one image's instances, and return new ones with their other fields kept."""
    found = {name: instances[name] for name in PUBLIC if name in instances}
    found = step({**found, "rows": every_row(found)})
    fields = {name: found[name] for name in PUBLIC if name in found}
    if others := {name: values for name, values in instances.items() if name not in PUBLIC}:
        fields.update(_instances(others)[found["rows"].cpu()].items())  # they need not be tensors
    return _instances(fields, instances.metainfo)


def _instances(fields: Mapping[str, Any], metainfo: dict | None = None) -> InstanceData:
    """Skip the constructor's checks of each field's length, which take most of its time."""
    instances = InstanceData(metainfo=metainfo or None)
    for name, values in fields.items():
        instances.set_field(values, name)
    return instances
