"""A model's candidates on labelled images, kept to try any post-processing on."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.dataset import BaseDataset

from ..core.calibration import Calibration
from ..core.calibration.fit import Examples
from ..core.matching import COCO_IOUS, Columns, Matches, match, objects_table, rows_of
from ..core.precision import average_precision
from ..core.quality import interval_quality
from ..models import WLUDetector
from ..models.sources import Batch, BeforeSuppression, FinalBoxes, Source
from ..postprocess import BoxTable, ImageSizes, PostProcessor
from ..postprocess.keys import flattened
from ..postprocess.pipeline import with_keys
from .data import batches
from .inference import engine_for

_PROBED_IMAGES = 4


@dataclass
class Outputs:
    """The candidates of all images, as one batch on the CPU, and the images' objects."""

    candidates: BoxTable
    sizes: ImageSizes
    objects: Columns
    skip: frozenset[str] = frozenset()  # of their source

    def __len__(self) -> int:
        return len(self.sizes.scales)

    def subset(self, images: Sequence[int]) -> "Outputs":
        numbers = torch.full((len(self),), -1)
        numbers[list(images)] = torch.arange(len(images))
        candidates = self.candidates.replace(images=numbers[self.candidates.images])
        objects = {**self.objects, "images": numbers.numpy()[self.objects["images"]]}
        return replace(
            self,
            candidates=candidates[candidates.images >= 0],
            sizes=ImageSizes(*(values[list(images)] for values in self.sizes)),
            objects=rows_of(objects, objects["images"] >= 0),
        )

    def table(
        self, test_cfg: Mapping[str, Any], calibration: Calibration | None = None
    ) -> BoxTable:
        steps = PostProcessor(test_cfg, calibration, self.skip)
        detections = steps.select(self.candidates, self.sizes)
        return BoxTable.cat([steps.annotate(part, self.sizes) for part in detections.by_images(64)])

    def likely_objects(self, test_cfg: Mapping[str, Any]) -> BoxTable:
        """Return the best detections before any rescoring, as many as there are objects."""
        detections = self.table(with_keys(test_cfg, rescore=None))
        return detections[detections.scores.argsort(descending=True)[: len(self.objects["labels"])]]

    def columns(self, detections: BoxTable) -> Columns:
        """Give detections as evaluation takes them, with the ``limits`` of their images."""
        columns = {**detections.columns(), "limits": self.sizes.limits[detections.images]}
        return {name: values.numpy() for name, values in columns.items()}

    def detect(
        self, test_cfg: Mapping[str, Any], calibration: Calibration | None = None
    ) -> Columns:
        return self.columns(self.table(test_cfg, calibration))

    def match(self, test_cfg: Mapping[str, Any], ious: Sequence[float] = COCO_IOUS) -> Matches:
        return match(self.detect(test_cfg), self.objects, ious)

    def examples(self, test_cfg: Mapping[str, Any]) -> Examples:
        """Return what a calibration is fitted to. Raise ``ValueError`` if it is too little."""
        detections = self.table(test_cfg)
        columns = {**self.columns(detections), "rows": detections.indices().numpy()}
        matches = match(columns, self.objects)
        own, objects = matches.pairs()
        PostProcessor(test_cfg).coverage.rank(len(own["rows"]))
        hits, counted = np.zeros((len(columns["rows"]), 10), bool), np.zeros_like(columns["rows"])
        hits[matches.detections["rows"]] = matches.matched.T >= 0
        counted[matches.detections["rows"]] = ~matches.ignored[0]
        errors = np.zeros_like(columns["bboxes"])
        errors[own["rows"]] = objects["bboxes"].clip(0, own["limits"]) - own["bboxes"]
        return Examples(detections, self.sizes, *map(torch.from_numpy, (hits, counted, errors)))

    def without_branch(self) -> BoxTable:
        """Return the candidates as they are without a variance branch."""
        candidates = self.candidates
        if candidates.shifts is None:
            return candidates
        return candidates.replace(shifts=None, edge_stds=candidates.head_stds)

    def own_detections(self, test_cfg: Mapping[str, Any]) -> BoxTable:
        return replace(self, candidates=self.without_branch()).table(test_cfg)

    def interval_quality(self, test_cfg: Mapping[str, Any], calibration: Calibration) -> dict:
        matches = match(self.detect(test_cfg, calibration), self.objects, [0.5])
        return interval_quality(matches, calibration.describe(PostProcessor(test_cfg).coverage))

    def mean_ap(self, test_cfg: Mapping[str, Any], calibration: Calibration | None = None) -> float:
        matches = match(self.detect(test_cfg, calibration), self.objects)
        return float(average_precision(matches).mean())


def prepared(model: WLUDetector, loaded: dict) -> Batch:
    batch = model.data_preprocessor(loaded)  # type: ignore[operator]
    return Batch.of(batch["inputs"], batch["data_samples"])


def first_batches(model: WLUDetector, cfg: Config, dataset: BaseDataset) -> Iterator[Batch]:
    for loaded in batches(cfg, dataset, range(min(len(dataset), _PROBED_IMAGES))):
        yield prepared(model, loaded)


@torch.no_grad()
def earliest_source(model: WLUDetector, probes: Iterable[Batch]) -> Source:
    """Return the earliest boxes from which our steps give what the detector itself does.

    Some detectors go on to move or rescore boxes, or suppress in their own way. So the boxes
    before suppression are tried on a few images, which needs no knowledge of any family.
    """
    source = model.wlu_plan().source
    stock = with_keys(model.test_cfg)
    if model.head_decoder or not (BeforeSuppression.stage(model) and flattened(stock).get("nms")):
        return source
    early, same, total = BeforeSuppression(), 0, 0
    with contextlib.suppress(Exception):  # a head that cannot do without its own suppression
        steps = PostProcessor(stock, skip=early.skip)
        for batch in probes:
            ours = _rows(steps(early.candidates(model, batch, steps), batch.sizes))
            theirs = _rows(source.detect(model, batch, model.wlu_plan().steps))
            total += max(len(ours), len(theirs))
            same += int((torch.cdist(ours, theirs, p=1) < 0.1).any(dim=1).sum())
        if same >= 0.95 * total > 0:
            return early
    if not isinstance(source, FinalBoxes):
        raise ValueError(
            "This detector changes its boxes after suppression, so its fused boxes cannot be "
            "calibrated. Put its own `nms` back."
        )
    return source


def _rows(table: BoxTable) -> torch.Tensor:
    others = torch.stack([table.images, table.labels, 100 * table.scores], dim=1)
    return torch.cat([table.bboxes, others], dim=1)


@torch.no_grad()
def run_model(
    model: WLUDetector,
    cfg: Config,
    dataset: BaseDataset,
    title: str,
    rows: Sequence[int] | None = None,
    source: Source | None = None,
) -> Outputs:
    """Run the network once on each image of ``rows``, or of the whole dataset."""
    rows = range(len(dataset)) if rows is None else rows
    source = source or earliest_source(model, first_batches(model, cfg, dataset))
    tables, sizes, seen = [], [], 0
    with engine_for(model, len(rows)):
        for loaded in batches(cfg, dataset, rows, title):
            batch = prepared(model, loaded)
            candidates = source.candidates(model, batch, model.wlu_plan().steps)
            candidates = candidates.replace(images=candidates.images + seen, others=(), rows=None)
            tables.append(candidates.map(torch.Tensor.cpu))
            sizes.append(batch.sizes)
            seen += len(batch.samples)
    return Outputs(
        BoxTable.cat(tables),
        ImageSizes(*(torch.cat(column).cpu() for column in zip(*sizes, strict=True))),
        objects_table([dataset.get_data_info(row)["instances"] for row in rows]),
        source.skip,
    )
