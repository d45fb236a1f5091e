"""The one way to run a detector over a dataset."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from mmengine.dataset import BaseDataset, pseudo_collate

from ..core.labelled import LabelledBoxes, objects_table
from ..core.scenes import THUMBNAIL, find_scenes
from ..core.table import BoxTable, ImageSizes
from ..datasets.images import thumbnail
from ..models.detector import WLUDetector
from ..models.plan import Plan
from ..models.sources import Batch, BeforeNMS, NoBoxesBeforeNMS, Source
from .data import batches, names_and_appearance
from .inference import Network, engine_for_job

_PROBED_IMAGES = 4


def network_for(model: WLUDetector, engine: str, dataset: BaseDataset, images: int) -> Network:
    """Return a ``Network`` for a job of so many images, which are like those of ``dataset``."""

    def example() -> torch.Tensor:
        return model.data_preprocessor(pseudo_collate([dataset[0]]))["inputs"]  # type: ignore

    return Network(model, engine_for_job(engine, images), example)


@torch.no_grad()
def run_on_dataset(
    network: Network,
    dataset: BaseDataset,
    title: str = "",
    rows: Sequence[int] | None = None,
    plan: Plan | None = None,
    scenes: str | None = None,
) -> LabelledBoxes:
    """Run the network once on each image.

    Args:
        title: Of the progress bar. Without one, there is none.
        rows: The images to take. By default, all.
        plan: By default, the detector's own.
        scenes: The pattern of ``--scenes``.

    Returns:
        The candidates, on the CPU, with the scenes of their images.
        ``Plan.finish`` turns them into detections.
    """
    detector, own_plan = network.current()
    plan, rows = plan or own_plan, range(len(dataset)) if rows is None else rows
    names, appearance = names_and_appearance(dataset)
    found = scenes and find_scenes(names, appearance, scenes)  # a wrong pattern fails at once
    thumbnails = np.full((len(dataset), THUMBNAIL**2), np.nan, np.float32)
    tables, sizes, seen = [], [], 0
    for loaded in batches(detector.cfg, dataset, rows, title):
        for place, image in enumerate(loaded["inputs"], seen):
            thumbnails[rows[place]] = thumbnail(image.permute(1, 2, 0).numpy())
        batch = network.batch(loaded)
        candidates = plan.source.candidates(detector, batch, plan.post)
        candidates = candidates.replace(images=candidates.images + seen, others=(), rows=None)
        tables.append(candidates.map(torch.Tensor.cpu))
        sizes.append(batch.sizes)
        seen += len(batch.samples)
    found = found or find_scenes(names, appearance._replace(thumbnails=thumbnails))
    return LabelledBoxes(
        BoxTable.cat(tables),
        ImageSizes(*(torch.cat(column).cpu() for column in zip(*sizes, strict=True))),
        objects_table([dataset.get_data_info(row)["instances"] for row in rows]),
        getattr(dataset, "undefined_labels", ()),
        found.subset(rows),
    )


def first_batches(network: Network, dataset: BaseDataset) -> Iterator[Batch]:
    """Yield a dataset's first few images, to try a detector on."""
    rows = range(min(len(dataset), _PROBED_IMAGES))
    return map(network.batch, batches(network.model.cfg, dataset, rows))


@torch.no_grad()
def earliest_source(detector: WLUDetector, plan: Plan, probes: Iterable[Batch]) -> Source:
    """Return the boxes before NMS if ``plan`` reproduces the detector's output from them.

    Otherwise return the plan's own source. Some detectors move or rescore boxes after NMS, or
    suppress in their own way. Trying a few images finds that without knowledge of any family.

    Raises:
        ValueError: If the plan fuses boxes that the detector then changes.
    """
    if detector.head_decoder or not (BeforeNMS.stage(detector) and plan.post.nms):
        return plan.source
    early, same, total = Plan.of(detector, plan.post, BeforeNMS()), 0, 0
    try:
        for batch in probes:
            candidates = early.source.candidates(detector, batch, early.post)
            rebuilt, own = map(
                _rows, (early.post(candidates, batch.sizes), plan.detect(detector, batch))
            )
            total += max(len(rebuilt), len(own))
            same += int((torch.cdist(rebuilt, own, p=1) < 0.1).any(dim=1).sum())
    except NoBoxesBeforeNMS:
        return plan.source
    if same >= 0.95 * total > 0:
        return early.source
    if plan.post.fuses and total:
        raise ValueError(
            "This detector changes its boxes after suppression, so its fused boxes cannot be "
            "calibrated. Put its own `nms` back."
        )
    return plan.source


def _rows(table: BoxTable) -> torch.Tensor:
    others = torch.stack([table.images, table.labels, 100 * table.scores], dim=1)
    return torch.cat([table.bboxes, others], dim=1)
