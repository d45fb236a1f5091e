"""``Predictor``: from images to detections, in Python."""

import warnings
import zlib
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from mmengine.config import Config
from mmengine.structures import InstanceData

from ..core.calibration.calibrator import calibrator_for, required, thresholds_of
from ..core.calibration.thresholds import Thresholds
from ..core.table import ImageSizes
from ..datasets.image_pipeline import ImagePipeline
from ..engine.inference import LONG_JOB, Network, collated
from ..engine.tiling import run_on_tiles, tile_size
from ..models.loading import class_counts
from ..models.validity import checksum_of, embed_calibrator
from ..postprocess.instances import from_instances, to_instances
from ..postprocess.keys import with_keys
from ..postprocess.tiles import merge_tiles, tile_windows
from .loading import load

ImageLike = str | Path | np.ndarray


class Predictor:
    """A trained model, ready for image files or (H, W, 3) BGR arrays.

    Images go through the config's own test pipeline. If that has a special loader, an array stands
    for what the loader gives. Several threads may share one predictor.

    Args:
        checkpoint: From ``wlu`` or from training. No code in it is run.
        config: Needed only if the checkpoint does not carry a usable one.
        device: By default, a GPU if there is one.
        level: The coverage of the intervals, if not the one that the model was calibrated with.
        joint: Whether the level holds for all four edges of a box at once.
        batch_size: The most images that go through the network at once.
        engine: ``torch``, ``onnxruntime``, ``bfloat16`` or ``int8``. On a CPU, ``auto`` takes
            ``int8`` for a model that was calibrated with it, and else ONNX Runtime, if that is
            installed and gives torch's results. Finding that out takes a few seconds.
        recall: Keep only the boxes over a threshold for each class, which gives this recall with
            90% confidence. A class that cannot reach it keeps all boxes, with a warning.
        precision: Likewise.
        tile: Detect in overlapping tiles of this many pixels, and merge the boxes. By default, as
            the model was calibrated; 0 turns tiles off. Masks are left out.
        job_size: The number of images to come, if known. For under 100, ``auto`` is ``torch``.

    Attributes:
        model: The ``WLUDetector``. Changes to its weights and settings apply from the next call.
        classes: The names of the labels.
        engine: The engine that was chosen.
        thresholds: For a ``recall`` or ``precision``, the score threshold of each class, by name.
    """

    thresholds: dict[str, float] | None = None

    def __init__(
        self,
        checkpoint: str | Path,
        config: str | Path | Config | None = None,
        device: str | None = None,
        level: float | None = None,
        joint: bool | None = None,
        batch_size: int = 8,
        engine: str = "auto",
        recall: float | None = None,
        precision: float | None = None,
        tile: int | None = None,
        job_size: int = LONG_JOB,
    ) -> None:
        if batch_size < 1:
            raise ValueError(f"The batch size must be at least 1, not {batch_size}.")
        self.model, self.batch_size = load(checkpoint, config, device), batch_size
        if asked := {k: v for k, v in dict(level=level, joint=joint).items() if v is not None}:
            calibrator = calibrator_for("Levels", self.model.wlu_plan().calibrator)
            intervals = vars(calibrator.with_coverage(**asked).coverage)
            self.model.test_cfg = with_keys(self.model.test_cfg, intervals=intervals)
        count = max((count for _, count in class_counts(self.model)), default=0)
        self.classes = self.model.classes or tuple(f"class {label}" for label in range(count))
        self.tile = tile_size(tile, self.model.wlu_plan().calibrator)
        self._targets = (recall, precision)
        if thresholds := self._thresholds():
            self.thresholds = thresholds.by_class(self.classes)
            if notes := thresholds.notes(self.classes):
                warnings.warn(" ".join(notes), stacklevel=2)
        self.pipeline = ImagePipeline(self.model.cfg)
        if engine == "auto" and not self.pipeline.reads_bgr:
            engine = "torch"  # without an image, the loader's channels are unknown
        self.network = Network(
            self.model, engine, self._example, LONG_JOB if self.tile else job_size
        )
        self.engine = self.network.engine

    @overload
    def __call__(self, images: ImageLike, suppress: bool = True) -> InstanceData: ...
    @overload
    def __call__(self, images: list[Any], suppress: bool = True) -> list[InstanceData]: ...
    def __call__(self, images: Any, suppress: bool = True) -> Any:
        """Detect objects.

        Args:
            images: A file, a (H, W, 3) BGR array in 0..255, or a list of those.
            suppress: If false, return the candidates that would have entered NMS.

        Returns:
            An ``InstanceData`` on the CPU, or a list with one for each image. It has ``bboxes``
            (N, 4), ``scores`` (N,) and ``labels`` (N,), best first. A calibrated model adds
            ``probabilities`` (N,), ``edge_intervals`` (N, 4, 2) and ``size_intervals`` (N, 2, 2).
        """
        if not isinstance(images, list | tuple):
            return self([images], suppress)[0]
        results = self._detect_all(images, suppress)
        if suppress and (thresholds := self._thresholds()):
            return [found[thresholds.keep(found)] for found in results]
        return results

    def count(self, image: ImageLike) -> dict[str, list[float]]:
        """Return, by class, the estimate, low and high of the number of objects in an image.

        That includes objects that the detector misses, and does not depend on any threshold.
        """
        calibrator = calibrator_for("Counts", self.model.wlu_plan().calibrator)
        counter, prepared = required(calibrator.at_tile(self.tile).counter), self.prepare(image)
        detections = from_instances(self._detect_all([prepared], suppress=True))
        sizes = ImageSizes.of([prepared], True, "cpu")
        counts = counter.of_images(detections, sizes, calibrator.coverage.level)
        return counter.named(counts[0], self.classes)

    def _thresholds(self) -> Thresholds | None:
        """Ask the current calibrator, so that thresholds never outlive it."""
        if self._targets == (None, None):
            return None
        calibrator = self.model.wlu_plan().calibrator
        return thresholds_of(calibrator and calibrator.at_tile(self.tile), *self._targets)

    def _detect_all(self, images: Sequence[Any], suppress: bool) -> list[InstanceData]:
        if self.tile:
            if not suppress:
                raise ValueError("The candidates before NMS are not available with tiles.")
            return list(map(self._detect_in_tiles, images))
        results: dict[int, InstanceData] = {}
        for start in range(0, len(images), window := 4 * self.batch_size):
            # Padding changes a network's outputs, so only images of one shape share a batch.
            by_shape: dict[tuple, list[tuple[int, dict]]] = defaultdict(list)
            for index, image in enumerate(images[start : start + window], start):
                prepared = image if isinstance(image, dict) else self.prepare(image)
                by_shape[prepared["img"].shape].append((index, prepared))
            for same in by_shape.values():
                for first in range(0, len(same), self.batch_size):
                    indices, batch = zip(*same[first : first + self.batch_size], strict=True)
                    results.update(zip(indices, self._detect(batch, suppress), strict=True))
        return [results[index] for index in range(len(images))]

    def prepare(self, image: ImageLike) -> dict[str, Any]:
        """Run the config's test pipeline on one image. A call takes the result in its place."""
        if isinstance(image, np.ndarray):
            return self.transform(self.pipeline.load_array(image))
        return self.transform(self.pipeline.load_file(image))

    def transform(self, loaded: dict[str, Any]) -> dict[str, Any]:
        """Do the part of :meth:`prepare` that follows loading. Tiles are cut and resized later."""
        return loaded if self.tile else self.pipeline.transform(loaded)

    def identity(self) -> str:
        """Return a text that changes with the weights, the calibration and the settings."""
        state, calibrator = self.model.state_dict(), self.model.calibrator
        state.update(embed_calibrator(calibrator) if calibrator else {})
        return f"{checksum_of(state)}-{zlib.crc32(repr(self.model.cfg.to_dict()).encode())}"

    def _example(self) -> torch.Tensor:
        noise = np.random.default_rng(0).integers(256, size=(240, 320, 3), dtype=np.uint8)
        prepared = self.pipeline.transform(self.pipeline.load_frame(noise))
        return self.model.data_preprocessor(collated([prepared]))["inputs"]

    def _detect_in_tiles(self, image: Any) -> InstanceData:
        pixels = (image if isinstance(image, dict) else self.prepare(image))["img"]
        windows = tile_windows(pixels.shape[1], len(pixels), self.tile)
        detector, plan = self.network.current()
        with torch.no_grad():
            run = partial(plan.detect, detector)
            boxes, _ = run_on_tiles(
                self.network, self.pipeline, pixels, windows, run, self.batch_size
            )
        merged = merge_tiles(boxes, windows)
        if plan.calibrator:
            merged = plan.calibrator.after_merging(merged, ImageSizes.unscaled([windows[-1, 2:]]))
        return to_instances(merged, 1)[0]

    def _detect(self, prepared: Sequence[dict], suppress: bool) -> list[InstanceData]:
        detector, plan = self.network.current()
        with torch.inference_mode():
            batch = self.network.batch_of(prepared)
            if suppress:
                results = [sample.pred_instances for sample in plan.predict(detector, batch)]
            else:
                candidates = plan.source.candidates(detector, batch, plan.post)
                candidates = plan.post(candidates, batch.sizes, with_nms=False)
                results = to_instances(candidates.replace(others=()), len(prepared))
        for instances in results:
            for name, values in list(instances.items()):
                if torch.is_tensor(values):  # a copy, so that callers can change it in place
                    instances.set_field(values.to("cpu", copy=True), name)
        return results
