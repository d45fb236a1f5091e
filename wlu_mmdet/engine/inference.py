"""Faster ways to run a trained network, for prediction only."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from .onnx import has_onnx, open_session, traced

ENGINES = ("auto", "torch", "bfloat16")
LONG_JOB = 100  # images
_PATIENCE = 4  # images; tracing takes seconds, which a single photo should not wait for


def use_engine(detector: Any, engine: str) -> None:
    """Replace the calls that take nearly all of a detector's time, on this instance alone."""
    if engine not in ENGINES:
        raise ValueError(f"The engine is one of {', '.join(ENGINES)}, not {engine!r}.")
    if engine == "bfloat16":  # not the head, whose outputs need more than 8 bits
        detector.extract_feat = partial(_in_bfloat16, detector.extract_feat)
    elif engine == "auto" and has_onnx() and detector.data_preprocessor.device.type == "cpu":
        detector.extract_feat = InOnnxRuntime(detector, detector.extract_feat)
        if detector.head_decoder:
            head = detector.bbox_head
            head.forward = InOnnxRuntime(head, head.forward)


@contextlib.contextmanager
def engine_for(detector: Any, images: int) -> Iterator[None]:
    """Use ``auto`` within a block, if so many images make up for its start and none is in use."""
    if images < LONG_JOB or "extract_feat" in vars(detector):
        yield
        return
    use_engine(detector, "auto")
    try:
        yield
    finally:
        for module in detector.modules():
            for name in [k for k, v in vars(module).items() if isinstance(v, InOnnxRuntime)]:
                delattr(module, name)


def _in_bfloat16(function: Callable, images: Tensor, *others: Any, **options: Any) -> Any:
    with torch.autocast(images.device.type, torch.bfloat16):
        outputs = function(images, *others, **options)
    return tree_map(lambda each: each.float() if torch.is_tensor(each) else each, outputs)


class InOnnxRuntime:
    """A method of ``owner`` from tensors to tensors, which ONNX Runtime takes over if it can.

    A trace may hold for one shape only, so a shape that recurs is first run both ways. If they
    ever disagree, or the network has no form in ONNX, torch does the rest.
    """

    def __init__(self, owner: nn.Module, method: Callable) -> None:
        self.owner, self.method = owner, method
        self.patience, self.gave_up = _PATIENCE, False
        self.session: Any = None
        self.seen: set[tuple] = set()
        self.checked: dict[tuple, Any] = {}  # from the inputs' shapes to the outputs' nesting

    def __reduce__(self) -> tuple:
        return InOnnxRuntime, (self.owner, self.method)  # a session cannot be copied

    def __call__(self, *args: Any, **options: Any) -> Any:
        inputs, nesting = tree_flatten(args)
        plain = not options and all(map(torch.is_tensor, inputs))
        if self.gave_up or not plain or torch.jit.is_tracing():
            return self.method(*args, **options)
        if (shapes := tuple(each.shape for each in inputs)) in self.checked:
            return tree_unflatten(self._run(inputs), self.checked[shapes])
        outputs = self.method(*args)
        if self.patience > 0 or shapes not in self.seen:
            self.seen.add(shapes)
            self.patience -= len(inputs[0])
            return outputs
        expected, structure = tree_flatten(outputs)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self.session = self.session or self._trace(inputs, nesting)
            for actual, wanted in zip(self._run(inputs), expected, strict=True):
                torch.testing.assert_close(actual, wanted, rtol=0, atol=1e-4 * _largest(wanted))
            self.checked[shapes] = structure
        except Exception:  # the tracer's and the runtime's errors share no other base class
            self.gave_up, self.session = True, None
        return outputs

    def _run(self, inputs: list[Tensor]) -> list[Tensor]:
        arrays = {f"input{i}": each.contiguous().numpy() for i, each in enumerate(inputs)}
        return list(map(torch.from_numpy, self.session.run(None, arrays)))

    def _trace(self, inputs: list[Tensor], nesting: Any) -> Any:
        method = self.method

        class Flat(nn.Module):
            def forward(self, *tensors: Tensor) -> list[Tensor]:
                return tree_flatten(method(*tree_unflatten(list(tensors), nesting)))[0]

        flat, names = Flat().eval(), [f"input{i}" for i in range(len(inputs))]
        flat.owner = self.owner  # the tracer takes weights from submodules alone
        axes = {name: {axis: f"{name}_{axis}" for axis in (0, 2, 3)} for name in names}
        with torch.inference_mode(False), torch.no_grad():
            first = tuple(each[:1].clone() for each in inputs)
            graph = traced(flat, first, input_names=names, dynamic_axes=axes)
        return open_session(graph, torch.get_num_threads())


def _largest(values: Tensor) -> float:
    return max(values.abs().max().item(), 1)
