"""The one way to run a trained detector, with an engine that is chosen once."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from mmcv.cnn import ConvModule
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torch.utils._pytree import tree_map

from ..models.detector import WLUDetector
from ..models.plan import Plan
from ..models.sources import Batch
from .onnx import OnnxFunction, OnnxUnsupported, has_onnx, other_shapes

ENGINES = ("auto", "torch", "onnxruntime", "bfloat16")
LONG_JOB = 100  # images; for fewer, tracing the network costs more than ONNX Runtime saves


def engine_for_job(engine: str, images: int) -> str:
    """Return ``torch`` in the place of ``auto`` for a job that is too short for ONNX Runtime."""
    return "torch" if engine == "auto" and images < LONG_JOB else engine


class Network:
    """A detector, prepared for prediction by one engine. The detector itself is never changed.

    Args:
        model: A loaded detector. If its weights or settings change, the engine is prepared again.
        engine: One of ``ENGINES``. ``auto`` is ``onnxruntime`` if that works, else ``torch``.
        example: A function that returns a (1, C, H, W) input, for ONNX Runtime to be checked on.

    Attributes:
        engine: The engine that was chosen.
        note: A sentence that names it, and says why ``auto`` did not take ONNX Runtime.
    """

    def __init__(
        self,
        model: WLUDetector,
        engine: str = "torch",
        example: Callable[[], Tensor] | None = None,
    ) -> None:
        if engine not in ENGINES:
            raise ValueError(f"The engine is one of {', '.join(ENGINES)}, not {engine!r}.")
        self.model: Any = model
        self.device: Any = self.model.data_preprocessor.device
        if engine == "auto" and (self.device.type != "cpu" or not has_onnx()):
            engine = "torch"
        self.engine = "onnxruntime" if engine == "auto" else engine
        self._example: Any = example() if example and self.engine == "onnxruntime" else None
        self._prepared: tuple[Any, Any] = (None, None)
        self.note = f"Engine: {self.engine}."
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

    def _prepare(self) -> Any:
        detector = fold_batch_norm(self.model)
        if self.engine == "bfloat16":  # not the head, whose outputs need more than 8 bits
            detector.extract_feat = partial(_in_bfloat16, detector.extract_feat)
        elif self.engine == "onnxruntime":
            if self.device.type != "cpu" or not has_onnx():
                raise OnnxUnsupported(
                    "ONNX Runtime needs a CPU, and `pip install onnx onnxruntime`."
                )
            inputs = other_shapes(self._example)
            detector.extract_feat = OnnxFunction(detector, detector.extract_feat, inputs)
            if detector.head_decoder:
                head, features = detector.bbox_head, list(map(detector.extract_feat, inputs))
                head.forward = OnnxFunction(head, head.forward, features)
        return detector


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
