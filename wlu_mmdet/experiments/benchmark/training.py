"""Benchmark the head's targets, loss and backward pass, on batches of 8 at 416 px."""

from collections.abc import Iterator

import torch
from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.structures import InstanceData

from ...core.paths import config
from .comparison import Comparison, Job

_BATCH, _SIZE = 8, 416


def comparisons(device: torch.device) -> Iterator[Comparison]:
    """Yield comparisons of our head with ``YOLOV3Head``, at 7 and at 100 boxes per image."""
    for boxes in (7, 100):
        yield Comparison(
            f"Targets + loss + backward, {boxes} boxes an image",
            _step("yolo_wlu_d53_416", boxes, 80, device),
            _step("yolov3_d53_416", boxes, 80, device),
            "YOLOV3Head",
            rounds=7,
        )


def growth(device: torch.device) -> Iterator[Comparison]:
    """Yield comparisons of our head with itself, at ten times the boxes or the classes."""
    base = _step("yolo_wlu_d53_416", 100, 80, device)
    for work, boxes, classes in (("1,000 boxes an image", 1000, 80), ("800 classes", 100, 800)):
        larger = _step("yolo_wlu_d53_416", boxes, classes, device)
        yield Comparison(f"Loss, {work}", larger, base, "100 boxes, 80 classes", rounds=3)


def _step(config_name: str, boxes: int, classes: int, device: torch.device) -> Job:
    model = Config.fromfile(config(config_name)).model
    head = MODELS.build({**model.bbox_head, "num_classes": classes, "train_cfg": model.train_cfg})
    generator = torch.Generator().manual_seed(0)

    def maps(channels: int) -> list[torch.Tensor]:
        shapes = [(_BATCH, channels, _SIZE // s, _SIZE // s) for s in head.featmap_strides]
        return [torch.randn(s, generator=generator).to(device).requires_grad_() for s in shapes]

    def objects() -> InstanceData:
        sizes = _SIZE * 0.75 * 30 ** -torch.rand(boxes, 2, generator=generator)  # 10 to 312 px
        corners = (_SIZE - sizes) * torch.rand(boxes, 2, generator=generator)
        labels = torch.randint(classes, (boxes,), generator=generator)
        bboxes = torch.cat([corners, corners + sizes], 1)
        return InstanceData(bboxes=bboxes, labels=labels).to(device)

    batch = [objects() for _ in range(_BATCH)]
    outputs = [maps(3 * (5 + classes)), *([maps(12)] if hasattr(head, "convs_variance") else [])]

    def step() -> None:
        losses = head.loss_by_feat(*outputs, batch, [{}] * _BATCH)
        total = torch.stack([level for levels in losses.values() for level in levels]).sum()
        torch.autograd.grad(total, [level for levels in outputs for level in levels])

    return step
