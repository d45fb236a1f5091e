"""A model's candidates on labelled images, kept to try any post-processing on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dataset import BaseDataset

from ...evaluation.matching import COCO_IOUS, Matches, Table, match, objects_table
from ...evaluation.precision import average_precision
from ...models import WLUDetector
from ...postprocess import Fields, Frames, PostProcessor
from .datasets import batches


@dataclass
class Outputs:
    """The candidates of all images, as one batch on the CPU, and the images' objects."""

    candidates: Fields
    frames: Frames
    objects: Table

    def __len__(self) -> int:
        return len(self.frames.scales)

    def detect(self, test_cfg: Mapping[str, Any]) -> Table:
        found = PostProcessor(test_cfg)(self.candidates, self.frames)
        return {name: values.numpy() for name, values in found.items()}

    def match(self, test_cfg: Mapping[str, Any], ious: Sequence[float] = COCO_IOUS) -> Matches:
        return match(self.detect(test_cfg), self.objects, ious)

    def mean_ap(self, test_cfg: Mapping[str, Any]) -> float:
        return float(average_precision(self.match(test_cfg)).mean())


@torch.no_grad()
def run_model(
    model: WLUDetector,
    cfg: Config,
    dataset: BaseDataset,
    title: str,
    rows: Sequence[int] | None = None,
) -> Outputs:
    """Run the network once on each image of ``rows``, or of the whole dataset."""
    rows = range(len(dataset)) if rows is None else rows
    parts: list[Fields] = []
    metas: list[dict] = []
    for batch in batches(cfg, dataset, rows, title):
        batch = model.data_preprocessor(batch)
        found = model.candidates(batch["inputs"])
        found["images"] = found["images"] + len(metas)
        parts.append({name: values.cpu() for name, values in found.items()})
        metas += [sample.metainfo for sample in batch["data_samples"]]
    return Outputs(
        {name: torch.cat([part[name] for part in parts]) for name in parts[0]},
        Frames.of(metas, rescale=True, device="cpu"),
        objects_table([dataset.get_data_info(row)["instances"] for row in rows]),
    )
