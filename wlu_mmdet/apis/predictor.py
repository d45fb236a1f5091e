"""From images to detections, in Python."""

import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, overload

import cv2
import numpy as np
import torch
from mmcv.transforms import Compose
from mmdet.structures import DetDataSample
from mmengine.config import Config
from mmengine.structures import InstanceData
from torch import nn

from ..datasets.images import read_image
from ..datasets.pipelines import configured_classes, inference_loader, innermost, resizing_steps
from ..engine.configs.files import copy_config, load_config
from ..engine.configs.stored import stored_config
from ..engine.folding import fold_batch_norm
from ..engine.inference import use_engine
from ..engine.safe_loading import stored_classes
from ..models.loading import class_counts
from ..models.sources import Batch
from ..models.validity import checksum_of
from ..postprocess.keys import flattened
from ..postprocess.pipeline import with_keys
from .loading import build_detector, read_checkpoint

Source = str | Path | np.ndarray


class Predictor:
    """A trained model, ready for image files or (H, W, 3) BGR arrays.

    Args:
        checkpoint: From ``wlu`` or from training. No code in it is run.
        config: Needed only if the checkpoint does not carry a usable one.
        device: By default, a GPU if there is one.
        level: The coverage of the intervals, if not the one that the model was calibrated with.
        joint: Whether ``level`` is asked of all four edges together.
        batch_size: The most images that go through the network at once.
        engine: ``auto`` hands the network to ONNX Runtime after a few images, on a CPU and if that
            is installed. ``torch`` never does. ``bfloat16`` is faster on some processors, and moves
            the results a little.
    """

    def __init__(
        self,
        checkpoint: str | Path,
        config: str | Path | Config | None = None,
        device: str | None = None,
        level: float | None = None,
        joint: bool | None = None,
        batch_size: int = 8,
        engine: str = "auto",
    ) -> None:
        if batch_size < 1:
            raise ValueError(f"The batch size must be at least 1, not {batch_size}.")
        stored = read_checkpoint(checkpoint)
        if config is None:
            cfg = stored_config(stored)
        else:
            cfg = copy_config(config if isinstance(config, Config) else load_config(config))
        asked = {k: v for k, v in dict(level=level, joint=joint).items() if v is not None}
        if asked:
            test_cfg = cfg.model.get("test_cfg") or {}
            coverage = {**(flattened(test_cfg).get("intervals") or {}), **asked}
            cfg.model.test_cfg = with_keys(test_cfg, intervals=coverage)

        self.model: Any = build_detector(cfg, stored, device)
        self.postprocess = self.model.wlu_plan().steps
        if asked and not self.postprocess.calibration:
            raise ValueError("This model has no intervals to set a level for. Run `wlu calibrate`.")
        fold_batch_norm(self.model)
        use_engine(self.model, engine)
        self.classes = _class_names(stored, cfg, self.model)
        self.batch_size = batch_size
        steps = innermost(inference_loader(cfg)).pipeline
        self._to_float32 = any(step.get("to_float32") for step in steps)
        self._resize = Compose(resizing_steps(cfg))

    @overload
    def __call__(self, images: Source, suppress: bool = True) -> InstanceData: ...
    @overload
    def __call__(self, images: list[Any], suppress: bool = True) -> list[InstanceData]: ...
    def __call__(self, images: Any, suppress: bool = True) -> Any:
        """Return the detections of an image, or of each in a list, on the CPU.

        Without ``suppress``, return the candidates that would have entered suppression.
        """
        if not isinstance(images, list | tuple):
            return self([images], suppress)[0]
        results: dict[int, InstanceData] = {}
        # Padding changes a network's outputs, so only images of one shape share a batch.
        waiting: dict[tuple, dict[int, dict]] = defaultdict(dict)
        for index, image in enumerate(images):
            prepared = image if isinstance(image, dict) else self.prepare(image)
            waiting[prepared["img"].shape][index] = prepared
            if sum(map(len, waiting.values())) == 4 * self.batch_size or index == len(images) - 1:
                for same in waiting.values():
                    results.update(
                        zip(same, self._detect(list(same.values()), suppress), strict=True)
                    )
                waiting.clear()
        return [results[index] for index in range(len(images))]

    def prepare(self, image: Source) -> dict[str, Any]:
        """Read and resize one image."""
        pixels = image if isinstance(image, np.ndarray) else read_image(image)
        if pixels.ndim != 3 or pixels.shape[2] != 3:
            raise ValueError(f"An array must be (H, W, 3) in BGR order, not {pixels.shape}.")
        if pixels.dtype != np.uint8 and (0 < pixels.max() <= 1 or pixels.max() > 256):
            raise ValueError(f"An array must span 0..255, but this one ends at {pixels.max():g}.")
        pixels = pixels.astype(np.float32) if self._to_float32 else pixels
        shape = pixels.shape[:2]
        image_info = dict(img=pixels, ori_shape=shape, img_shape=shape, scale_factor=(1, 1))
        try:
            return self._resize(image_info)
        except cv2.error:
            cause = f"An image of {shape[1]} x {shape[0]} is too thin to be resized for this model."
            raise ValueError(cause) from None

    def identity(self) -> str:
        """A text that changes with the weights and the settings."""
        assert self.model.cfg
        settings = repr(self.model.cfg.to_dict()).encode()
        return f"{checksum_of(self.model.state_dict())}-{zlib.crc32(settings)}"

    @torch.inference_mode()
    def _detect(self, prepared: list[dict], suppress: bool) -> list[InstanceData]:
        results: list[InstanceData] = []
        for start in range(0, len(prepared), self.batch_size):
            batch = prepared[start : start + self.batch_size]
            pixels = torch.from_numpy(np.stack([each["img"] for each in batch])).permute(0, 3, 1, 2)
            metas = [{key: value for key, value in each.items() if key != "img"} for each in batch]
            samples = [DetDataSample(metainfo=meta) for meta in metas]
            loaded = self.model.data_preprocessor(dict(inputs=pixels, data_samples=samples))
            samples = loaded["data_samples"]
            if suppress:
                detected = self.model.predict(loaded["inputs"], samples)
                instances = [sample.pred_instances for sample in detected]
            else:
                instances = self.model.wlu_plan().unsuppressed(
                    self.model, Batch.of(loaded["inputs"], samples)
                )
            with torch.inference_mode(False):  # so that callers can change the results in place
                results += map(_on_cpu, instances)
        return results


def _on_cpu(instances: InstanceData) -> InstanceData:
    for name, values in list(instances.items()):
        if torch.is_tensor(values):
            instances.set_field(values.to("cpu", copy=True), name)
    return instances


def _class_names(checkpoint: Mapping[str, Any], cfg: Config, model: nn.Module) -> Sequence[str]:
    counts = {count for _, count in class_counts(model)}
    for names in (stored_classes(checkpoint), configured_classes(cfg)):
        if names and counts <= {len(names)}:
            return tuple(names)
    return tuple(f"class {label}" for label in range(max(counts, default=0)))
