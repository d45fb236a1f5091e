"""Convert between ``BoxTable`` and MMEngine's ``InstanceData``, which MMDetection passes around."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmengine.structures import InstanceData

from ..core.table import PUBLIC, BoxTable

_COLUMNS = (*PUBLIC, "group_weights", "group_spreads", "group_edge_stds", "group_shifts")
_EMPTY = InstanceData()


def from_instances(batch: Sequence[InstanceData]) -> BoxTable:
    """Return one table for a batch. It remembers the instances, for their other fields."""
    tables = []
    for image, instances in enumerate(batch):
        columns = {name: instances[name] for name in _COLUMNS if name in instances}
        columns["bboxes"] = getattr(columns["bboxes"], "tensor", columns["bboxes"])  # BaseBoxes
        rows = torch.arange(len(instances), device=columns["scores"].device)
        tables.append(BoxTable(torch.full_like(rows, image), **columns, rows=rows))
    return (BoxTable.cat(tables) if len(tables) > 1 else tables[0]).replace(others=batch)


def to_instances(
    table: BoxTable, batch_size: int, names: Sequence[str] = PUBLIC
) -> list[InstanceData]:
    """Split a table that is sorted by image.

    Returns:
        For each image, the columns in ``names``, and the other fields that its boxes came with.
    """
    bounds = torch.arange(batch_size + 1, device=table.images.device)
    counts = torch.searchsorted(table.images, bounds).diff().tolist()
    columns = table.columns()
    parts = {name: columns[name].split(counts) for name in (*names, "rows") if name in columns}
    rows, batch = parts.pop("rows", ()), []
    for image in range(batch_size):
        fields = {name: part[image] for name, part in parts.items()}
        source = table.others[image] if table.others else _EMPTY
        if others := {name: value for name, value in source.items() if name not in _COLUMNS}:
            fields.update(_instances(others)[rows[image].cpu()].items())
        batch.append(_instances(fields, source.metainfo))
    return batch


def _instances(fields: Mapping[str, Any], metainfo: dict | None = None) -> InstanceData:
    """Skip the constructor's checks of each field's length, which take most of its time."""
    instances = InstanceData(metainfo=metainfo or None)
    for name, values in fields.items():
        instances.set_field(values, name)
    return instances
