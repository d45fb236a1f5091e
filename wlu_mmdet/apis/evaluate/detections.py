"""Get the detections to evaluate, from a checkpoint or from a results file."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...core.calibration.calibrator import Calibrator
from ...core.labelled import LabelledBoxes
from ...datasets.formats.coco import id_key
from ...datasets.results import read_results
from ..inputs import Inputs, load_calibration


@dataclass
class Subject:
    """A detector and the labelled images to evaluate it on."""

    detect: Callable[[], LabelledBoxes]  # the slow part, which waits until all options are checked
    calibrator: Calibrator | None
    classes: list[str]
    paths: list[Path]
    image_ids: list[str]
    read: Callable[[int, Path], np.ndarray | None]  # from an image's index and path to BGR pixels
    facts: dict  # `labels`, `notes`, `trained_on` and `calibrated_on` of results.json
    split: str | None = None  # within the labels, if they hold several


def of_results_file(
    inputs: Inputs, calibration: str | Path | None, needs_images: bool = True
) -> Subject:
    """Return the detections in a results file, with what an optional calibration adds."""
    calibrator = load_calibration(calibration) if calibration else None
    fitted_for = calibrator.settings if calibrator else {}
    results = read_results(inputs.model, str(inputs.labels), fitted_for, inputs.scenes)

    def detect() -> LabelledBoxes:
        raw = results.labelled
        return raw.with_boxes(calibrator.annotate_all(raw.boxes, raw.sizes)) if calibrator else raw

    fitted_on = set(fitted_for.get("fitted_on", ()))
    seen = sum(each in fitted_on for each in results.fingerprints())
    facts = dict(labels=str(inputs.labels), notes=[], trained_on=0, calibrated_on=seen)
    paths = [Path(image.name) for image in results.labels.images]
    if needs_images or inputs.images:
        paths = results.find_images(inputs.images)
    ids = [id_key(image.id) for image in results.labels.images]
    return Subject(detect, calibrator, results.classes, paths, ids, results.picture, facts)


def of_checkpoint(inputs: Inputs) -> Subject:
    """Return a checkpoint's detector, with the images of its ``test_dataloader``."""
    from ...datasets.images import read_image  # all of these need MMDetection
    from ...engine.configs.stored import stored_datasets
    from ...engine.data import (
        labelled_images,
        notes_on,
        readable_datasets,
        shared_images,
        training_datasets,
    )
    from ...engine.inference import LONG_JOB
    from ...engine.running import network_for, run_on_dataset
    from ...engine.tiling import tile_size
    from ..eval_config import load_with_data

    model, notes = load_with_data(inputs)
    images, plan = labelled_images(model.cfg, "test"), model.wlu_plan()
    tile = tile_size(inputs.tile, plan.calibrator)
    network = network_for(model, inputs.engine, images, LONG_JOB if tile else len(images))
    fitted_on = stored_datasets(model.meta, "calib_dataloader", "val_dataloader")
    fitted_on = fitted_on if plan.calibrator else []
    facts = dict(
        labels=str(images.ann_file),
        notes=[*notes, *notes_on(images), network.note, *[f"Tiles: {tile} px."] * bool(tile)],
        trained_on=len(shared_images(images, training_datasets(model.cfg))),
        calibrated_on=len(shared_images(images, readable_datasets(model.cfg, fitted_on))),
    )
    infos: list = [images.get_data_info(row) for row in range(len(images))]
    paths, ids = [Path(i["img_path"]) for i in infos], [id_key(i["img_id"]) for i in infos]

    def detect() -> LabelledBoxes:
        candidates = run_on_dataset(network, images, "Evaluating", scenes=inputs.scenes, tile=tile)
        return plan.on_whole_images(candidates)

    def read(_: int, path: Path) -> np.ndarray:
        return read_image(path)

    classes, split = images.metainfo["classes"], getattr(images, "split", None)
    calibrator = plan.calibrator and plan.calibrator.at_tile(tile)
    return Subject(detect, calibrator, classes, paths, ids, read, facts, split)
