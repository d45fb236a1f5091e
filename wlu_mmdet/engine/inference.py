"""The one way to run a trained detector, with an engine that is chosen once."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from mmcv.cnn import ConvModule
from mmdet.structures import DetDataSample
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torch.utils._pytree import tree_map

from ..models.detector import WLUDetector
from ..models.plan import Plan
from ..models.sources import Batch
from .onnx import OnnxFunction, OnnxUnsupported, has_onnx, other_shapes

ENGINES = ("auto", "torch", "onnxruntime", "bfloat16", "int8")
_IN_ONNX = ("onnxruntime", "int8")
LONG_JOB = 100  # images; for fewer, tracing the network costs more than ONNX Runtime saves


class Network:
    """A detector, prepared for prediction by one engine. The detector itself is never changed.

    Args:
        model: A loaded detector. If its weights or settings change, the engine is prepared again.
        engine: One of ``ENGINES``. On a CPU, ``auto`` is ``int8`` for a model that was calibrated
            with it, else ``onnxruntime`` if that works and pays. Otherwise it is ``torch``.
        example: A function that returns a (1, C, H, W) input, for ONNX Runtime to be checked on.
        images: How many images there are to run, if that is known.
        graph: A graph for ``int8``, in the place of the one that the calibration holds.

    Attributes:
        engine: The engine that was chosen.
        note: A sentence that names it, and says why ``auto`` did not take ONNX Runtime.
    """

    def __init__(
        self,
        model: WLUDetector,
        engine: str = "torch",
        example: Callable[[], Tensor] | None = None,
        images: int = LONG_JOB,
        graph: bytes = b"",
    ) -> None:
        if engine not in ENGINES:
            raise ValueError(f"The engine is one of {', '.join(ENGINES)}, not {engine!r}.")
        self.model: Any = model
        self.device: Any = self.model.data_preprocessor.device
        self.engine, self.graph = engine, graph
        is_quantised = bool(self._int8_graph())
        if engine == "auto":
            self.engine = "onnxruntime" if images >= LONG_JOB else "torch"
            self.engine = "int8" if is_quantised else self.engine
            if self.device.type != "cpu" or not has_onnx():
                self.engine = "torch"
        self._example: Any = example() if example and self.engine in _IN_ONNX else None
        self._prepared: tuple[Any, Any] = (None, None)
        self.note = f"Engine: {self.engine}."
        if is_quantised and self.engine != "int8":
            self.note += " The calibration was fitted in int8, so check it with `wlu evaluate`."
        try:
            self.current()
        except OnnxUnsupported as error:
            if engine != "auto":
                raise
            self.engine, self.note = "torch", f"Engine: torch. {error}"

    def __getstate__(self) -> dict:
        return {**vars(self), "_prepared": (None, None)}  # a session cannot be copied

    def current(self) -> tuple[Any, Plan]:
        """Return a copy of the detector that runs in the engine, and the plan to predict by."""
        with _PREPARING:
            plan = self.model.wlu_plan()
            if plan is not self._prepared[1]:
                self._prepared = self._prepare(), plan
            return self._prepared

    def batch(self, loaded: dict) -> Batch:
        """Normalise and pad what a dataloader gave, and move it to the device."""
        return Batch.of(**self.model.data_preprocessor(loaded))

    def batch_of(self, prepared: Sequence[dict]) -> Batch:
        """Like :meth:`batch`, for images of one shape from ``ImagePipeline.transform``."""
        return self.batch(collated(prepared))

    def _int8_graph(self) -> bytes:
        calibrator = self.model.wlu_plan().calibrator
        return self.graph or (calibrator.int8_graph if calibrator else b"")

    def _prepare(self) -> Any:
        detector = fold_batch_norm(self.model)
        if self.engine == "bfloat16":  # not the head, whose outputs need more than 8 bits
            detector.extract_feat = partial(_in_bfloat16, detector.extract_feat)
        elif self.engine in _IN_ONNX:
            if self.device.type != "cpu" or not has_onnx():
                raise OnnxUnsupported(
                    "ONNX Runtime needs a CPU, and `pip install onnx onnxruntime`."
                )
            graph = self._int8_graph() if self.engine == "int8" else b""
            if self.engine == "int8" and not graph:
                raise ValueError("This model has no int8 form. Run `wlu calibrate --engine int8`.")
            _move_into_onnx(detector, other_shapes(self._example), graph)
        return detector


def collated(prepared: Sequence[dict]) -> dict:
    """Return images of one shape from ``ImagePipeline.transform`` as a dataloader would."""
    pixels = torch.from_numpy(np.stack([each["img"] for each in prepared])).permute(0, 3, 1, 2)
    metas = [{key: value for key, value in each.items() if key != "img"} for each in prepared]
    return dict(inputs=pixels, data_samples=[DetDataSample(metainfo=meta) for meta in metas])


def _move_into_onnx(detector: Any, examples: list[Tensor], graph: bytes) -> None:
    """Make ``extract_feat`` run in ONNX Runtime, and with it the head, if that has a decoder."""
    function = features = detector.extract_feat
    if has_head := detector.head_decoder and not detector.variance_branch:
        head = detector.bbox_head.forward

        def function(images: Tensor) -> Any:
            return head(features(images))

    detector.extract_feat = OnnxFunction(detector, function, examples, graph)
    if has_head:
        detector.bbox_head.forward = lambda outputs: outputs


_PREPARING = threading.RLock()  # torch's tracer is not safe to use from several threads


def fold_batch_norm(module: nn.Module) -> Any:
    """Return a copy of a module in which each ``ConvModule``'s batch norm is part of its conv.

    All other weights, and the hooks, are shared with the original. mmcv's ``fuse_conv_bn`` changes
    convolutions in place, which is wrong where several levels share one.
    """
    if not module._modules or isinstance(module, torch.jit.ScriptModule):
        return module
    block: Any = object.__new__(type(module))
    children = module._modules.items()
    folded = {name: child if child is None else fold_batch_norm(child) for name, child in children}
    vars(block).update(vars(module), _modules=folded)
    if (
        isinstance(block, ConvModule)
        and block.order[:2] == ("conv", "norm")
        and isinstance(block.conv, nn.Conv2d)
        and type(block.conv).__name__ == "Conv2d"  # subclasses may standardise their weights
        and isinstance(block.norm, nn.BatchNorm2d)
        and block.norm.track_running_stats
    ):
        with torch.inference_mode(False):
            block.conv = fuse_conv_bn_eval(block.conv.eval(), block.norm.eval())
        setattr(block, block.norm_name, nn.Identity())
    return block


def _in_bfloat16(function: Callable, images: Tensor, *others: Any, **options: Any) -> Any:
    with torch.autocast(images.device.type, torch.bfloat16):
        outputs = function(images, *others, **options)
    return tree_map(lambda each: each.float() if torch.is_tensor(each) else each, outputs)
