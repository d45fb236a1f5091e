"""The steps of ``wlu export``, in order."""

import copy
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...core.calibration.calibrator import thresholds_of
from ...core.files import replacing, require_free
from ...datasets.pipelines import image_steps
from ...engine.inference import Network
from ...engine.onnx import has_onnx, traced, with_network
from ..predictor import Predictor
from .check import check, clutter
from .graph import THRESHOLDS, WholeModel
from .operators import ExportableOps, for_tensorrt

FORMAT_VERSION = 2


def export(
    model: str | Path,
    *,
    out: str | Path,
    config: Any = None,
    level: float | None = None,
    joint: bool | None = None,
    recall: float | None = None,
    precision: float | None = None,
    device: str | None = None,
    overwrite: bool = False,
) -> int:
    """Write one ONNX graph from resized images to detections, if it agrees with PyTorch.

    Args:
        model: A checkpoint whose head has a decoder.
        out: The ``.onnx`` file.
        config: The model's config. Needed only if the checkpoint has no usable config.
        level: The coverage of the intervals. By default, the level of the calibration.
        joint: Whether the level holds for all four edges of a box at once.
        recall: Keep only the boxes over the thresholds for this recall, as ``Predictor`` does.
        precision: Likewise.
        device: Where PyTorch runs for the comparison. By default the CPU, which agrees best.
        overwrite: Replace ``out`` if it exists.

    Returns:
        The number of detections on which the graph was compared with PyTorch.
    """
    require_free(out := Path(out), overwrite=overwrite)
    if not has_onnx():
        raise RuntimeError("Export needs two more packages. Run: pip install onnx onnxruntime")
    import onnx

    options: dict[str, Any] = dict(recall=recall, precision=precision, job_size=0)  # torch, or int8
    predictor = Predictor(model, config, device or "cpu", level, joint, **options)
    if predictor.tile:
        raise ValueError("The graph cannot cut tiles. Export a model calibrated with --tile 0.")
    by_class = thresholds_of(predictor.model.wlu_plan().calibrator, recall, precision)
    resizing, reference = _resizing(predictor), WholeModel(predictor.network, by_class, False)
    size = resizing["size"] or (416, 416)
    thresholds = [getattr(reference.plan.post, name) for name in THRESHOLDS]
    content = _trace(predictor.network, reference, torch.from_numpy(clutter(2, (160, 128), seed=0)))
    graph = onnx.load_from_string(content)
    if predictor.engine == "int8":
        with_network(graph, reference.model.extract_feat.graph)
    for_tensorrt(graph)
    compared = check(graph.SerializeToString(), reference, thresholds, size)

    del graph.graph.input[1]
    fixed = onnx.numpy_helper.from_array(np.array(thresholds, np.float32), "thresholds")
    graph.graph.initializer.append(fixed)
    calibrator = reference.plan.calibrator
    metadata = dict(
        format_version=FORMAT_VERSION,
        classes=predictor.classes,
        preprocessing=dict(resizing, layout="NHWC", dtype="uint8", channels="RGB"),
        intervals=vars(calibrator.coverage) if calibrator else None,
        thresholds=predictor.thresholds,
    )
    onnx.helper.set_model_props(
        graph, {k: json.dumps(v, ensure_ascii=False) for k, v in metadata.items()}
    )
    onnx.checker.check_model(graph)
    with replacing(out) as scratch:
        scratch.write_bytes(graph.SerializeToString())
    return compared


def _resizing(predictor: Predictor) -> dict[str, Any]:
    """Describe the resizing that the graph's user must do. The graph pads and normalises."""
    loader, *steps = image_steps(predictor.model.cfg)
    if not predictor.pipeline.reads_bgr:
        raise ValueError(f"The graph takes 8-bit colour images, so it cannot match {dict(loader)}.")
    steps = [step for step in steps if step.type != "Pad"]
    if not steps:
        return dict(size=None, keep_ratio=False, interpolation="bilinear")
    if len(steps) > 1 or steps[0].type != "Resize" or "scale" not in steps[0]:
        raise ValueError("Export needs a test pipeline with one Resize to a `scale`, and any Pad.")
    size = np.broadcast_to(steps[0].scale, 2).tolist()
    defaults = dict(keep_ratio=False, interpolation="bilinear")
    return dict(size=size, **{key: steps[0].get(key, value) for key, value in defaults.items()})


@torch.no_grad()
def _trace(network: Network, reference: WholeModel, images: torch.Tensor) -> bytes:
    inputs = (images, torch.zeros(len(THRESHOLDS)))
    outputs = list(reference(*inputs))
    dynamic = {
        "images": {0: "batch", 1: "height", 2: "width"},
        **{n: {0: "detections"} for n in outputs},
    }
    if network.device.type != "cpu":
        network = Network(copy.deepcopy(network.model).cpu())
    whole = WholeModel(network, reference.by_class, tracing=True).eval()
    with ExportableOps():
        names = dict(input_names=["images", "thresholds"], output_names=outputs)
        return traced(whole, inputs, **names, dynamic_axes=dynamic)
