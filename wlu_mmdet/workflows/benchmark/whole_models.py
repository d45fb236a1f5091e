"""From an image to detections, through the public APIs."""

import importlib.util
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from mmdet.apis import inference_detector, init_detector
from mmdet.models import SSDHead
from mmengine.config import Config
from mmengine.hub import get_config
from mmengine.utils import get_installed_path
from torch.utils.flop_counter import FlopCounterMode

from ...paths import config
from ..common.configs import copy_config
from ..common.timing import median_seconds
from ..common.training import quietly
from ..export import export
from ..export.runtime import detect, open_session
from ..predict import Predictor
from .comparison import Comparison

_YOLOV3 = "yolo/yolov3_d53_8xb8-ms-416-273e_coco.py"
DETECTORS = {
    "YOLOv3": _YOLOV3,
    "SSD300": "ssd/ssd300_coco.py",
    "RetinaNet R50": "retinanet/retinanet_r50_fpn_1x_coco.py",
    "Faster R-CNN R50": "faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py",
    "Mask R-CNN R50": "mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py",
}


def darknet53(image: np.ndarray, device: torch.device, scratch: Path) -> Iterator[Comparison]:
    """Both have random weights, and so few candidates: the network is nearly all of the time."""
    stock = _untrained(get_config(f"mmdet::{_YOLOV3}"), device)
    cfg = Config.fromfile(config("yolo_wlu_d53_416"))
    torch.save(_untrained(cfg, device).state_dict(), scratch / "darknet53.pth")
    ours = Predictor(scratch / "darknet53.pth", cfg, str(device))
    jobs = (partial(ours, image), partial(inference_detector, stock, image))
    yield Comparison(
        "Darknet-53, image to detections", *jobs, "inference_detector", 21, target=0.85
    )


def given_model(
    predictor: Predictor, images: Sequence[np.ndarray], scratch: Path
) -> Iterator[Comparison]:
    """The user's own model in ONNX Runtime, which here runs on the CPU."""
    on_cpu = predictor.model.data_preprocessor.device.type == "cpu"
    if on_cpu and all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        export(predictor, scratch / "model.onnx")
        session = open_session(scratch / "model.onnx", torch.get_num_threads())
        yield Comparison(
            "The given model in ONNX Runtime, image to detections",
            lambda: [detect(session, image) for image in images],
            lambda: [predictor(image) for image in images],
            "Predictor",
            rounds=5,
            repeats=len(images),
        )


def detectors(image: np.ndarray, device: torch.device) -> Iterator[dict[str, Any]]:
    """Give the cost of each detector at its config's test size, and its published accuracy."""
    configs = {"YOLO-wLU": Config.fromfile(config("yolo_wlu_d53_416"))}
    configs |= {name: get_config(f"mmdet::{path}") for name, path in DETECTORS.items()}
    for name, cfg in configs.items():
        model = _untrained(cfg, device)
        job = partial(inference_detector, model, image)
        with FlopCounterMode(display=False) as counter:
            job()
        yield dict(
            name=name,
            parameters=sum(parameter.numel() for parameter in model.parameters()),
            flops=counter.get_total_flops(),
            ms=1e3 * median_seconds([job], device, rounds=2 if device.type == "cpu" else 20)[0],
            quoted_box_ap=_published_ap(DETECTORS[name]) if name in DETECTORS else None,
        )


def _untrained(cfg: Config, device: torch.device) -> torch.nn.Module:
    with quietly(), warnings.catch_warnings(record=True):  # that there is no checkpoint
        model = init_detector(copy_config(cfg), device=str(device), palette="coco")
        for part in ("neck", "bbox_head", "rpn_head", "roi_head"):  # a backbone's would download
            getattr(getattr(model, part, None), "init_weights", lambda: None)()
    if isinstance(head := getattr(model, "bbox_head", None), SSDHead):
        head.loss_cls = None  # MMDetection 3.3.0 reads it when it predicts, but never sets it
    return model.requires_grad_(False)


def _published_ap(path: str) -> float:
    index = Path(get_installed_path("mmdet"), ".mim", "configs", path).with_name("metafile.yml")
    models = yaml.safe_load(index.read_bytes())["Models"]
    entry = next(model for model in models if model["Config"].endswith(path))
    return entry["Results"][0]["Metrics"]["box AP"]
