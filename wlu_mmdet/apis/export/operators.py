"""Replacements, in standard ONNX operators, for operations that export wrongly or not at all."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...core.boxes import box_iou


class ExportableOps(TorchFunctionMode):
    """A context in which ``argsort``, ``sigmoid`` and ``index_add_`` export correctly."""

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.argsort:  # ONNX's TopK is stable, but the exporter refuses `stable=`
            return args[0].sort(descending=kwargs.get("descending", False))[1]
        if func is Tensor.sigmoid:  # ONNX Runtime's Sigmoid rounds tiny scores into ties
            return 1 / (1 + (-args[0]).exp())
        if func is Tensor.index_add_:  # the stock export is wrong for repeated indices
            target, dim, index, source = args
            index = index.view(-1, *[1] * (source.dim() - 1)).expand_as(source)
            return target.scatter_add(dim, index, source)
        return func(*args, **kwargs)


def for_tensorrt(model: Any) -> None:
    """Add casts, in place, around the integer nodes that TensorRT supports only for floats.

    The integers are counts and indices, which float32 represents exactly.
    """
    from onnx import TensorProto, helper, shape_inference

    typed = shape_inference.infer_shapes(model).graph.value_info
    floats = {
        value.name for value in typed if value.type.tensor_type.elem_type == TensorProto.FLOAT
    }
    operands, nodes = dict(Clip=3, CumSum=1, NonZero=1), []
    for node in model.graph.node:
        if node.op_type not in operands or node.input[0] in floats:
            nodes.append(node)
            continue
        result = node.output[0]
        for index, name in enumerate(node.input[: operands[node.op_type]]):
            if name:
                node.input[index] = cast = f"{result}_input{index}"
                nodes.append(helper.make_node("Cast", [name], [cast], to=TensorProto.FLOAT))
        node.output[0] = raw = f"{result}_raw"
        nodes += [node, helper.make_node("Cast", [raw], [result], to=TensorProto.INT64)]
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)


class _NonMaxSuppression(torch.autograd.Function):
    """ONNX's NMS: (G, K, 4) boxes and (G, 1, K) scores -> (S, 3) rows of (group, 0, kept index)."""

    @staticmethod
    def forward(ctx: Any, boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
        return boxes.new_zeros((1, 3), dtype=torch.long)  # only its type reaches the graph

    @staticmethod
    def symbolic(g: Any, boxes: Any, scores: Any, iou_threshold: float) -> Any:
        limits = (2**31, float(iou_threshold), 0.5)  # on the count, the IoU and the score
        constants = [g.op("Constant", value_t=torch.tensor([limit])) for limit in limits]
        return g.op("NonMaxSuppression", boxes, scores, *constants)


def find_leaders(boxes: Tensor, labels: Tensor, iou_threshold: float) -> Tensor:
    """Compute ``nms_leaders`` with operators that export to ONNX. Valid only when traced.

    Every class is a separate NMS batch. Offsetting the boxes by class would round their corners.

    Args:
        boxes: (N, 4), best first within a class.
        labels: (N,) integers.
        iou_threshold: A box is suppressed by a kept box whose IoU with it is above this.

    Returns:
        The (N,) index of the kept box that suppresses each box. A kept box has its own index.
    """
    # A dummy box in an extra class keeps every tensor below from being empty.
    boxes = torch.cat([boxes, boxes.new_zeros(1, 4)])
    labels, order = torch.cat([labels, labels.new_full((1,), 2**62)]).sort()
    boxes, count = boxes[order], order.size(0)
    index = torch.arange(count)
    starts_class = labels != torch.cat([labels[:1] - 1, labels[:-1]])
    starts, groups = starts_class.nonzero()[:, 0], starts_class.long().cumsum(0) - 1
    sizes = torch.cat([starts[1:], index[-1:] + 1]) - starts

    slots = index[: sizes.max()]
    rows = (starts[:, None] + slots).minimum(index[-1])
    scores = (sizes[:, None] - slots).float()[:, None]  # padding gets scores <= 0
    kept = _NonMaxSuppression.apply(boxes[rows], scores, iou_threshold)
    survivors = starts[kept[:, 0]] + kept[:, 2]

    # A box's leader is the first survivor of its class that suppresses it.
    counts = torch.zeros_like(starts).scatter_add(0, kept[:, 0], torch.ones_like(survivors))
    ends = counts.cumsum(0)[groups, None]
    places = (ends - counts[groups, None] + index[: counts.max()]).minimum(ends - 1)
    rivals = survivors[places.clamp(min=0)]
    suppresses = box_iou(boxes[:, None], boxes[rivals]) > iou_threshold
    leaders = torch.where(suppresses, rivals, index[:, None]).min(dim=1)[0].minimum(index)
    return torch.zeros_like(order).scatter(0, order, order[leaders])[:-1]
