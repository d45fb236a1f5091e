"""Quantise a network's ONNX graph to 8-bit integers."""

import logging
import tempfile
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from .onnx import INPUT, unsupported_if_it_fails

IMAGES = 48  # whose extremes set the ranges; clipping outliers cost Darknet-53 more mAP


def quantised(graph: bytes, inputs: Iterable[Tensor]) -> bytes:
    """Return a graph with int8 weights and activations, in ONNX's standard QDQ form.

    Args:
        graph: A float graph, from ``OnnxFunction``.
        inputs: (B, C, H, W) batches of the images that it will see.
    """
    import onnx
    from onnxruntime.quantization import QuantType, quantize_static

    model, feeds = onnx.load_from_string(graph), ({INPUT: x.contiguous().numpy()} for x in inputs)
    options: dict[str, Any] = dict(
        activation_type=QuantType.QUInt8,
        per_channel=True,
        reduce_range=True,  # 8-bit weights overflow on CPUs without VNNI, and 7 bits never do
        nodes_to_exclude=_last_layers(model.graph),
    )
    reader: Any = SimpleNamespace(get_next=lambda: next(feeds, None))
    with tempfile.TemporaryDirectory() as folder, unsupported_if_it_fails("Quantising failed"):
        logging.root.addFilter(is_quiet := lambda record: "quantization" not in record.pathname)
        try:
            quantize_static(model, file := Path(folder, "int8.onnx"), reader, **options)
        finally:
            logging.root.removeFilter(is_quiet)
        return file.read_bytes()


def _last_layers(graph: Any) -> list[str]:
    """Return the nodes from the last convolutions on. Boxes and scores need more than 8 bits."""
    wanted, names = {output.name for output in graph.output}, []
    for node in reversed(graph.node):
        if wanted.intersection(node.output):
            names.append(node.name)
            wanted.update(node.input if node.op_type != "Conv" else ())
    return names
