"""From an image to detections, through the public APIs."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from mmdet.apis import inference_detector
from mmengine.config import Config

from ...apis.export import export
from ...apis.export.runtime import detect
from ...apis.loading import stock_detector
from ...apis.predictor import Predictor
from ...engine.inference import ENGINES
from ...engine.onnx import has_onnx, open_session
from .comparison import Comparison


def against_stock(
    cfg: Config, checkpoint: str | Path, device: torch.device, images: Sequence[np.ndarray]
) -> Iterator[Comparison]:
    stock = stock_detector(cfg, checkpoint, device)
    for engine in ENGINES:
        predictor = Predictor(checkpoint, cfg, str(device), engine=engine)
        _each(predictor, images)  # with the round of warm-up, the engine has checked every shape
        yield Comparison(
            f"Predictor, image to detections, engine {engine}",
            partial(_each, predictor, images),
            partial(_each, partial(inference_detector, stock), images),
            "inference_detector, stock",
            rounds=3,
            repeats=len(images),
        )


def _each(detector: Callable, images: Sequence[np.ndarray]) -> list:
    return [detector(image) for image in images]


def in_onnx_runtime(predictor: Predictor, images: Sequence[np.ndarray]) -> Iterator[Comparison]:
    """The exported model, which here runs on the CPU."""
    on_cpu = predictor.model.data_preprocessor.device.type == "cpu"
    if on_cpu and has_onnx():
        with tempfile.TemporaryDirectory() as folder:
            export(predictor, file := Path(folder, "model.onnx"))
            session = open_session(file, torch.get_num_threads())
        yield Comparison(
            "ONNX Runtime, image to detections",
            lambda: [detect(session, image) for image in images],
            lambda: [predictor(image) for image in images],
            "Predictor, engine torch",
            rounds=5,
            repeats=len(images),
        )
