"""The one way to run a detector over a dataset."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from mmengine.dataset import BaseDataset, pseudo_collate
from tqdm import tqdm

from ..core.labelled import LabelledBoxes, objects_table
from ..core.scenes import THUMBNAIL, find_scenes
from ..core.table import BoxTable, ImageSizes
from ..datasets.image_pipeline import ImagePipeline
from ..datasets.images import thumbnail
from ..models.detector import WLUDetector
from ..models.plan import Plan
from ..models.sources import Batch, BeforeNMS, NoBoxesBeforeNMS, Source
from ..postprocess.tiles import tile_windows
from .data import batches, names_and_appearance
from .inference import Network
from .tiling import LabelledTiles, joined, run_on_tiles

_PROBED_IMAGES = 4


def network_for(
    model: WLUDetector, engine: str, dataset: BaseDataset, images: int, graph: bytes = b""
) -> Network:
    """Return a ``Network`` for a job of so many images, which are like those of ``dataset``."""

    def example() -> torch.Tensor:
        return model.data_preprocessor(pseudo_collate([dataset[0]]))["inputs"]  # type: ignore

    return Network(model, engine, example, images, graph)


@torch.no_grad()
def run_on_dataset(
    network: Network,
    dataset: BaseDataset,
    title: str = "",
    rows: Sequence[int] | None = None,
    plan: Plan | None = None,
    scenes: str | None = None,
    tile: int = 0,
) -> LabelledBoxes:
    """Run the network once on each image.

    Args:
        title: Of the progress bar. Without one, there is none.
        rows: The images to take. By default, all.
        plan: By default, the detector's own.
        scenes: The pattern of ``--scenes``.
        tile: Run on tiles of this size, which are then the images of the result.

    Returns:
        The candidates, on the CPU, with the scenes of their images.
        ``Plan.finish`` turns them into detections.
    """
    detector, own_plan = network.current()
    plan, rows = plan or own_plan, range(len(dataset)) if rows is None else rows
    names, appearance = names_and_appearance(dataset)
    found = scenes and find_scenes(names, appearance, scenes)  # a wrong pattern fails at once
    infos: list = [dataset.get_data_info(row) for row in rows]
    parts, thumbnails, windows = [], [], []

    def run(batch: Batch) -> BoxTable:
        return plan.source.candidates(detector, batch, plan.post).replace(others=())

    if tile:
        pipeline = ImagePipeline(detector.cfg)
        for info in tqdm(infos, title, mininterval=1, leave=False, disable=not title):
            pixels = pipeline.load_file(info["img_path"])["img"]
            thumbnails.append(thumbnail(pixels))
            windows.append(tile_windows(pixels.shape[1], len(pixels), tile))
            parts.append(run_on_tiles(network, pipeline, pixels, windows[-1], run))
    else:
        for loaded in batches(detector.cfg, dataset, rows, title):
            thumbnails += [thumbnail(image.permute(1, 2, 0).numpy()) for image in loaded["inputs"]]
            batch = network.batch(loaded)
            parts.append(joined([(run(batch), batch.sizes)]))

    appearance = appearance._replace(thumbnails=np.full((len(names), THUMBNAIL**2), np.nan, "f"))
    appearance.thumbnails[list(rows)] = thumbnails
    boxes, sizes = joined(parts)
    objects = objects_table([info["instances"] for info in infos])
    own = (found or find_scenes(names, appearance)).subset(rows)
    labelled = LabelledBoxes(boxes, sizes, objects, getattr(dataset, "undefined_labels", ()), own)
    if not tile:
        return labelled
    labelled.sizes = ImageSizes.unscaled([each[-1, 2:] for each in windows])
    return LabelledTiles.of(labelled, sizes, windows)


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
