"""Tracing and ONNX Runtime, in the same way on every supported torch."""

import contextlib
import ctypes
import importlib.util
import inspect
import io
import math
import os
import re
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate
from torch.utils._pytree import tree_flatten, tree_unflatten

OPSET = 17
_SESSIONS: weakref.WeakSet = weakref.WeakSet()

# ONNX Runtime reads this when it is imported. Otherwise it starts a thread that uploads usage data,
# and a forked child, which lacks that thread, hangs at exit.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


class OnnxUnsupported(RuntimeError):
    """A network has no form in ONNX, or its trace does not give torch's results."""


def has_onnx() -> bool:
    """Return whether both optional packages are installed."""
    return all(map(importlib.util.find_spec, ("onnx", "onnxruntime")))


def traced(module: nn.Module, inputs: tuple[Tensor, ...], **options: Any) -> bytes:
    """Return the ONNX graph of a TorchScript trace. The caller must check its results."""
    if "dynamo" in inspect.signature(torch.onnx.export).parameters:
        options["dynamo"] = False
    file: Any = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they say that a trace may be wrong
        torch.onnx.export(module, inputs, file, opset_version=OPSET, **options)
    return file.getvalue()


def open_session(model: bytes | Path, threads: int = 0) -> Any:
    """Return an ONNX Runtime session on the CPU. With 0 threads, ONNX Runtime chooses."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    # Threads that spin after a run would take the cores from whatever runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    source = model if isinstance(model, bytes) else str(model)
    _SESSIONS.add(
        session := onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    )
    return session


def _keep_sessions_forever() -> None:
    """A forked child lacks a session's threads, so freeing the session would wait without end."""
    for session in _SESSIONS:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_sessions_forever)


@contextlib.contextmanager
def unsupported_if_it_fails(what: str) -> Iterator[None]:
    """Raise the errors of the tracer and of ONNX Runtime as ``OnnxUnsupported``.

    Running out of memory, and errors of any other type, are raised as they are.
    """
    from onnxruntime.capi import onnxruntime_pybind11_state as state

    runtime_errors = (state.Fail, state.InvalidArgument, state.InvalidGraph, state.NotImplemented)
    try:
        yield
    except (RuntimeError, state.RuntimeException, *runtime_errors) as error:
        if re.search(r"alloc|out of memory", str(error), re.IGNORECASE):
            raise
        raise OnnxUnsupported(f"{what}: {str(error).splitlines()[0][:200]}") from error


def other_shapes(example: Tensor) -> list[Tensor]:
    """Return a (1, C, H, W) input, a taller one, and a batch of wider ones, with its strides."""
    height, width = example.shape[2:]
    step = math.gcd(height, width, 128)  # which the network's largest stride divides, if it must
    taller = interpolate(example, (height + step, width))
    wider = interpolate(example, (height, width + 3 * step))
    return [example, taller, torch.cat([wider, wider.flip(3)])]


class OnnxFunction:
    """A function from (nested) tensors to (nested) tensors, which runs in ONNX Runtime.

    A trace can be right for one shape only, so it is compared with torch on several.

    Args:
        owner: The module whose weights ``function`` uses.
        function: Takes one argument.
        examples: Arguments of different shapes. The first is traced.

    Raises:
        OnnxUnsupported: If the trace fails, or differs from ``function`` on any example.
    """

    @torch.inference_mode(False)
    @torch.no_grad()
    def __init__(self, owner: nn.Module, function: Callable, examples: Sequence[Any]) -> None:
        if not callable(function) or len(inspect.signature(function).parameters) != 1:
            raise OnnxUnsupported("ONNX Runtime cannot run a network that takes more than images.")
        inputs, nesting = tree_flatten(examples[0])
        self.names = [f"input{i}" for i in range(len(inputs))]

        class Flat(nn.Module):
            def forward(self, *tensors: Tensor) -> list[Tensor]:
                return tree_flatten(function(tree_unflatten(list(tensors), nesting)))[0]

        flat = Flat().eval()
        flat.owner = owner  # the tracer takes weights from submodules alone
        axes = {name: {axis: f"{name}_{axis}" for axis in (0, 2, 3)} for name in self.names}
        first, self.nesting = tree_flatten(function(examples[0]))
        with unsupported_if_it_fails("ONNX Runtime cannot run this network"):
            copies = tuple(each.clone() for each in inputs)
            graph = traced(flat, copies, input_names=self.names, dynamic_axes=axes)
            self.session = open_session(graph, torch.get_num_threads())
            expected = [first, *(tree_flatten(function(each))[0] for each in examples[1:])]
            actual = [tree_flatten(self(each))[0] for each in examples]
        if not all(map(_agree, tree_flatten(actual)[0], tree_flatten(expected)[0])):
            raise OnnxUnsupported("ONNX Runtime does not give torch's results for this network.")

    def __call__(self, inputs: Any) -> Any:
        arrays = (each.contiguous().numpy() for each in tree_flatten(inputs)[0])
        outputs = self.session.run(None, dict(zip(self.names, arrays, strict=True)))
        return tree_unflatten(list(map(torch.from_numpy, outputs)), self.nesting)


def _agree(actual: Tensor, expected: Tensor) -> bool:
    tolerance = 1e-4 * max(expected.abs().max().item(), 1)
    return actual.shape == expected.shape and torch.allclose(actual, expected, 0, tolerance)
