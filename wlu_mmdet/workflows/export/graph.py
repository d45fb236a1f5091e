"""The module that is traced: from resized RGB images to final detections."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ...data.pipelines import resizing_steps
from ...models import WLUDetector
from ...postprocess import NMS, Frames
from . import operators

# These are inputs while the graph is checked, so that a check can pass everything, or nothing.
THRESHOLDS = ("conf_thr", "score_thr", "final_score_thr")

OUTPUTS = dict(
    bboxes="boxes",
    scores="scores",
    labels="labels",
    edge_stds="edge_stds",
    edge_intervals="edge_intervals",
    images="image_index",
)


class WholeModel(nn.Module):
    """Takes (B, H, W, 3) uint8 RGB and the ``THRESHOLDS``. Returns a dict of ``OUTPUTS``."""

    def __init__(self, model: WLUDetector, tracing: bool) -> None:
        super().__init__()
        assert model.cfg
        self.model, self.postprocess = model, copy.copy(model.postprocessor())
        self.padding = [step for step in resizing_steps(model.cfg) if step.type == "Pad"]
        if not isinstance(suppress := self.postprocess.suppress, NMS):
            raise ValueError("Soft-NMS has no form in standard ONNX. Use NMS or a kind of M-NMS.")
        if tracing:
            self.postprocess.suppress = suppress = copy.copy(suppress)
            suppress.find_leaders = operators.nms_groups  # type: ignore[assignment]

    def forward(self, images: Tensor, thresholds: Tensor) -> dict[str, Tensor]:
        images = images.to(self.model.data_preprocessor.device)
        pixels = images.permute(0, 3, 1, 2).float().flip(1)  # as the pipeline has them: BGR
        limits = _size(pixels).to(pixels).repeat(images.size(0), 2)
        for step in self.padding:
            pixels = _padded(pixels, step)
        frames = Frames(
            torch.ones_like(limits), limits, _size(pixels).to(pixels).repeat(images.size(0), 2)
        )
        inputs = self._preprocess(pixels)

        given = dict(zip(THRESHOLDS, thresholds.unbind(), strict=True))
        self.postprocess.final_score_thr = given["final_score_thr"]
        features = self.model.extract_feat(inputs)
        outputs = self.model.bbox_head(features)
        candidates = self.model.decode(outputs, features, frames, {**self.model.test_cfg, **given})
        found = self.postprocess(candidates, frames)
        return {name: found[field].cpu() for field, name in OUTPUTS.items() if field in found}

    def _preprocess(self, pixels: Tensor) -> Tensor:
        """Do what the data preprocessor does."""
        settings = self.model.data_preprocessor
        if settings._channel_conversion:
            pixels = pixels.flip(1)
        if settings._enable_normalize:
            pixels = (pixels - settings.mean) / settings.std
        return _padded(
            pixels, dict(size_divisor=settings.pad_size_divisor, pad_val=settings.pad_value)
        )


def _size(pixels: Tensor) -> Tensor:
    return torch.stack([torch.as_tensor(pixels.size(dim)) for dim in (3, 2)])


def _padded(pixels: Tensor, step: Mapping[str, Any]) -> Tensor:
    shape = _size(pixels)
    wanted = shape.max().expand(2) if step.get("pad_to_square") else shape
    wanted = wanted.maximum(torch.tensor(step.get("size") or (0, 0)))
    divisor = step.get("size_divisor") or 1
    right, bottom = ((wanted + divisor - 1) // divisor * divisor - shape).unbind()
    value = step.get("pad_val", 0)
    value = torch.tensor(value["img"] if isinstance(value, Mapping) else value).view(-1, 1, 1)
    value = value.to(pixels)
    return pad(pixels - value, (0, right, 0, bottom)) + value  # type: ignore[arg-type]
