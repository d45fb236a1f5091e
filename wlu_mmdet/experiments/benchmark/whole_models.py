"""Benchmark whole models, from an image to detections, through the public APIs."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdet.apis import inference_detector
from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS

from ...apis.export import export
from ...apis.export.runtime import detect
from ...apis.loading import load
from ...apis.predictor import Predictor
from ...engine.onnx import has_onnx, open_session
from ...models.detector import detector_class, patch_ssd_head
from ...models.upgrades import baseline_config
from ...postprocess.keys import PLUGIN_KEYS, with_keys
from ...postprocess.nms import ops_device
from ...postprocess.pipeline import PostProcessor
from .comparison import Comparison


def stock_detector(cfg: Config, checkpoint: str | Path, device: torch.device) -> Any:
    """Return the checkpoint's network as a stock MMDetection model, without this plugin's parts."""
    ours = load(checkpoint, cfg, "cpu")
    cfg = baseline_config(ours)
    model, post = cfg.model, PostProcessor.parse(cfg.model.test_cfg)
    model.type = detector_class(model.pop("base", None), model)
    if post.fuses:
        model.test_cfg = with_keys(model.test_cfg, nms=post.with_nms("nms").nms)
    if model.test_cfg.keys() <= set(PLUGIN_KEYS):
        del model["test_cfg"]
    if (model.get("bbox_head") or {}).get("type") == "GaussianYOLOV3Head":
        added = ("loss_xy", "loss_wh", "weigh_by_size", "scale_gradient", "predicts_stds")
        model.bbox_head = {k: v for k, v in model.bbox_head.items() if k not in added}
        model.bbox_head.type = "YOLOV3Head"
    stock = revert_sync_batchnorm(MODELS.build(model))
    patch_ssd_head(stock)
    stock.load_state_dict(ours.state_dict(), strict=False)
    stock.cfg = cfg
    stock.to(ops_device(device))
    stock.eval()
    return stock


def against_stock(
    cfg: Config, checkpoint: str | Path, device: torch.device, images: Sequence[np.ndarray]
) -> Iterator[Comparison]:
    """Yield a comparison of ``Predictor`` with stock ``inference_detector`` for each engine."""
    stock = stock_detector(cfg, checkpoint, device)
    engines = ["auto", "torch"]
    if device.type != "cpu" or torch.ops.mkldnn._is_mkldnn_bf16_supported():  # else it is emulated
        engines.append("bfloat16")
    for engine in engines:
        predictor = Predictor(checkpoint, cfg, str(device), engine=engine)
        if predictor.engine == "int8":
            engines.append("onnxruntime")  # which `auto` is for any other model
        yield Comparison(
            f"Predictor, image to detections, engine {predictor.engine}",
            partial(_detect_one_by_one, predictor, images),
            partial(_detect_one_by_one, partial(inference_detector, stock), images),
            "inference_detector, stock",
            rounds=3,
            repeats=len(images),
        )


def _detect_one_by_one(detector: Callable, images: Sequence[np.ndarray]) -> list:
    return [detector(image) for image in images]


def in_onnx_runtime(
    checkpoint: str | Path, predictor: Predictor, images: Sequence[np.ndarray]
) -> Iterator[Comparison]:
    """Yield a comparison of the exported model with PyTorch, if on a CPU with ONNX installed."""
    on_cpu = predictor.model.data_preprocessor.device.type == "cpu"
    if on_cpu and has_onnx():
        with tempfile.TemporaryDirectory() as folder:
            export(checkpoint, out=(file := Path(folder, "model.onnx")), config=predictor.model.cfg)
            session = open_session(file, torch.get_num_threads())
        yield Comparison(
            "ONNX Runtime, image to detections",
            lambda: [detect(session, image) for image in images],
            lambda: [predictor(image) for image in images],
            "Predictor, engine torch",
            rounds=5,
            repeats=len(images),
        )
