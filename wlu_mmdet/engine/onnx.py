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

OPSET, INPUT = 17, "images"
_DOMAIN = "wlu"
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
    """A function from a batch of images to (nested) tensors, which runs in ONNX Runtime.

    A trace can be right for one shape only, so it is compared with torch on several.

    Args:
        owner: The module whose weights ``function`` uses.
        function: Takes one argument.
        examples: Arguments of different shapes. The first is traced.
        graph: A stored graph of the function, such as a quantised one. It is run unchecked.

    Raises:
        OnnxUnsupported: If the trace fails, or differs from ``function`` on any example.
    """

    @torch.inference_mode(False)
    @torch.no_grad()
    def __init__(
        self, owner: nn.Module, function: Callable, examples: Sequence[Any], graph: bytes = b""
    ) -> None:
        if not callable(function) or len(inspect.signature(function).parameters) != 1:
            raise OnnxUnsupported("ONNX Runtime cannot run a network that takes more than images.")
        first, self.nesting = tree_flatten(function(examples[0]))
        self.graph = graph
        if graph:
            self.session = open_session(graph, torch.get_num_threads())
            return

        class Flat(nn.Module):
            def forward(self, images: Tensor) -> list[Tensor]:
                return tree_flatten(function(images))[0]

        flat = Flat().eval()
        flat.owner = owner  # the tracer takes weights from submodules alone
        names = dict(input_names=[INPUT], dynamic_axes={INPUT: {0: "n", 2: "height", 3: "width"}})
        with unsupported_if_it_fails("ONNX Runtime cannot run this network"):
            self.graph = traced(flat, (examples[0].clone(),), **names)
            self.session = open_session(self.graph, torch.get_num_threads())
            expected = [first, *(tree_flatten(function(each))[0] for each in examples[1:])]
            actual = [tree_flatten(self(each))[0] for each in examples]
        if not all(map(_agree, tree_flatten(actual)[0], tree_flatten(expected)[0])):
            raise OnnxUnsupported("ONNX Runtime does not give torch's results for this network.")

    def __call__(self, images: Tensor) -> Any:
        arguments = (self.session, images)
        is_traced = torch.jit.is_tracing()
        outputs = (
            _Placeholder.apply(*arguments) if is_traced else _Placeholder.forward(None, *arguments)
        )
        return tree_unflatten(list(outputs), self.nesting)


class _Placeholder(torch.autograd.Function):
    """Runs a session. In a trace it becomes one node, for :func:`with_network` to replace."""

    @staticmethod
    def forward(ctx: Any, session: Any, images: Tensor) -> tuple[Tensor, ...]:
        outputs = session.run(None, {INPUT: images.detach().contiguous().numpy()})
        return tuple(map(torch.from_numpy, outputs))

    @staticmethod
    def symbolic(g: Any, session: Any, images: Any) -> Any:
        count = len(session.get_outputs())
        outputs = g.op(f"{_DOMAIN}::Network", images, outputs=count)
        for each in outputs if count > 1 else [outputs]:
            each.setType(images.type().with_sizes([None] * 4))
        return outputs


def with_network(model: Any, network: bytes) -> None:
    """Put a network's graph in the place of each placeholder of an ``onnx.ModelProto``."""
    from onnx import compose, helper, load_from_string

    nodes = []
    for number, node in enumerate(model.graph.node):
        if node.domain != _DOMAIN:
            nodes.append(node)
            continue
        inner = compose.add_prefix_graph(load_from_string(network).graph, f"network{number}/")
        nodes += [helper.make_node("Identity", node.input, [inner.input[0].name]), *inner.node]
        for source, target in zip(inner.output, node.output, strict=True):
            nodes.append(helper.make_node("Identity", [source.name], [target]))
        model.graph.initializer.extend(inner.initializer)
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    del model.opset_import[1:]  # the placeholder's


def _agree(actual: Tensor, expected: Tensor) -> bool:
    tolerance = 1e-4 * max(expected.abs().max().item(), 1)
    return actual.shape == expected.shape and torch.allclose(actual, expected, 0, tolerance)
