"""A model's candidates on labelled images, kept to try any post-processing on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dataset import BaseDataset
from torch import Tensor

from ...evaluation.coverage import interval_quality
from ...evaluation.matching import COCO_IOUS, Matches, Table, match, objects_table, rows_of
from ...evaluation.precision import average_precision
from ...models import WLUDetector
from ...postprocess import Fields, Frames, PostProcessor
from ...postprocess.fields import take, where
from ...postprocess.intervals import Calibration
from .datasets import batches

DELTAS = [10.0**power for power in range(-9, 0)]


@dataclass
class Outputs:
    """The candidates of all images, as one batch on the CPU, and the images' objects."""

    candidates: Fields
    frames: Frames
    objects: Table
    overrides: Mapping[str, Any] = field(default_factory=dict)  # of the head's decoder

    def __len__(self) -> int:
        return len(self.frames.scales)

    def subset(self, images: Sequence[int]) -> "Outputs":
        numbers = torch.full((len(self),), -1)
        numbers[list(images)] = torch.arange(len(images))
        found = {**self.candidates, "images": numbers[self.candidates["images"]]}
        objects = {**self.objects, "images": numbers.numpy()[self.objects["images"]]}
        return Outputs(
            take(found, where(found["images"] >= 0)),
            Frames(*(values[list(images)] for values in self.frames)),
            rows_of(objects, objects["images"] >= 0),
            self.overrides,
        )

    def likely_objects(self, test_cfg: Mapping[str, Any]) -> Fields:
        """Return the best detections before any rescoring, as many as there are objects."""
        postprocess = PostProcessor({**test_cfg, **self.overrides, "rescore": None})
        found = postprocess(self.candidates, self.frames)
        return take(found, found["scores"].argsort(descending=True)[: len(self.objects["labels"])])

    def detect(self, test_cfg: Mapping[str, Any], calibration: Calibration | None = None) -> Table:
        postprocess = PostProcessor({**test_cfg, **self.overrides}, calibration)
        found = postprocess(self.candidates, self.frames)
        found["limits"] = self.frames.limits[found["images"]]
        return {name: values.numpy() for name, values in found.items()}

    def match(self, test_cfg: Mapping[str, Any], ious: Sequence[float] = COCO_IOUS) -> Matches:
        return match(self.detect(test_cfg), self.objects, ious)

    def interval_quality(self, test_cfg: Mapping[str, Any], calibration: Calibration) -> dict:
        matches = match(self.detect(test_cfg, calibration), self.objects, [0.5])
        return interval_quality(matches, PostProcessor(test_cfg, calibration).promise)

    def mean_ap(self, test_cfg: Mapping[str, Any]) -> float:
        return float(average_precision(self.match(test_cfg)).mean())


def model_step(model: WLUDetector, batch: dict) -> tuple[Sequence[Tensor], Fields, Frames]:
    """Return a loaded batch's features, candidates and frames."""
    batch = model.data_preprocessor(batch)
    metas = [sample.metainfo for sample in batch["data_samples"]]
    frames = Frames.of(metas, True, batch["inputs"].device)
    features = model.extract_feat(batch["inputs"])
    return features, model.candidates(features, frames), frames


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
    frames: list[Frames] = []
    seen = 0
    for batch in batches(cfg, dataset, rows, title):
        _, found, own = model_step(model, batch)
        found["images"] = found["images"] + seen
        parts.append({name: values.cpu() for name, values in found.items()})
        frames.append(own)
        seen += len(own.scales)
    return Outputs(
        {name: torch.cat([part[name] for part in parts]) for name in parts[0]},
        Frames(*(torch.cat(column).cpu() for column in zip(*frames, strict=True))),
        objects_table([dataset.get_data_info(row)["instances"] for row in rows]),
        model.decoder.overrides,
    )
