"""Tracing and ONNX Runtime, in the same way on every supported torch."""

import importlib.util
import inspect
import io
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

OPSET = 17


def has_onnx() -> bool:
    """Whether both optional packages are installed."""
    return all(map(importlib.util.find_spec, ("onnx", "onnxruntime")))


def traced(module: nn.Module, inputs: tuple[Tensor, ...], **options: Any) -> bytes:
    """Export with TorchScript, which every torch has. The caller must check the graph."""
    if "dynamo" in inspect.signature(torch.onnx.export).parameters:
        options["dynamo"] = False
    file: Any = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they say that a trace may be wrong
        torch.onnx.export(module, inputs, file, opset_version=OPSET, **options)
    return file.getvalue()


def open_session(model: bytes | Path, threads: int = 0) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    # Threads that spin after a run would take the cores from whatever runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    source = model if isinstance(model, bytes) else str(model)
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
