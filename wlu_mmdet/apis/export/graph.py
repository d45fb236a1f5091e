"""The module that is traced: from resized RGB images to final detections."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ...core.calibration.thresholds import Thresholds
from ...datasets.pipelines import resizing_steps
from ...engine.inference import Network
from ...models.sources import Batch, Decoded
from ...postprocess import ImageSizes
from ...postprocess.suppress import NMS
from . import operators

# These are graph inputs during the check, so that it can keep all candidates or none. They become
# constants in the written file.
THRESHOLDS = ("conf_thr", "score_thr", "final_score_thr")

OUTPUTS = dict(
    bboxes="boxes",
    scores="scores",
    labels="labels",
    edge_stds="edge_stds",
    edge_intervals="edge_intervals",
    images="image_index",
    size_intervals="size_intervals",
    probabilities="probabilities",
)


class WholeModel(nn.Module):
    """Preprocessing, network and post-processing as one module.

    Args:
        network: A detector whose head has a decoder.
        by_class: Final score thresholds, if there are any.
        tracing: Use the NMS that exports to ONNX. Its results are valid only in the exported graph.
    """

    def __init__(self, network: Network, by_class: Thresholds | None, tracing: bool) -> None:
        super().__init__()
        self.by_class = by_class
        self.model, plan = network.current()
        if not isinstance(plan.source, Decoded):
            kind = type(self.model).__name__
            raise ValueError(f"This {kind} cannot be exported: only heads with a decoder can.")
        self.plan = replace(plan, post=plan.post.replace())  # a copy, whose thresholds can be set
        self.padding = [step for step in resizing_steps(self.model.cfg) if step.type == "Pad"]
        if not isinstance(suppressor := self.plan.post.suppressor, NMS):
            raise ValueError("Soft-NMS has no form in standard ONNX. Use NMS or a kind of M-NMS.")
        if tracing:
            suppressor.find_leaders = operators.find_leaders  # type: ignore[assignment]

    def forward(self, images: Tensor, thresholds: Tensor) -> dict[str, Tensor]:
        """Return the ``OUTPUTS`` by name, for (B, H, W, 3) uint8 RGB and the (3,) thresholds."""
        images = images.to(self.model.data_preprocessor.device).float()  # TensorRT has no uint8 op
        pixels = images.permute(0, 3, 1, 2).flip(1)  # (B, 3, H, W) BGR, as from the pipeline
        limits = _size(pixels).to(pixels).repeat(images.size(0), 2)
        for step in self.padding:
            pixels = _padded(pixels, step)
        sizes = ImageSizes(
            torch.ones_like(limits), limits, _size(pixels).to(pixels).repeat(images.size(0), 2)
        )
        for name, value in zip(THRESHOLDS, thresholds.unbind(), strict=True):
            setattr(self.plan.post, name, value)
        batch = Batch(self._preprocess(pixels), [], sizes)
        detections = self.plan.detect(self.model, batch)
        if self.by_class:  # which the check turns off together with the other thresholds
            detections = detections[self.by_class.keep(detections) | (thresholds[2] < 0)]
        columns = detections.columns()
        return {
            name: columns[column].cpu() for column, name in OUTPUTS.items() if column in columns
        }

    def _preprocess(self, pixels: Tensor) -> Tensor:
        """Convert channels, normalise and pad, as the model's data preprocessor does."""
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
    """Pad (B, 3, H, W) pixels on the right and bottom, as the ``Pad`` config ``step`` would."""
    shape = _size(pixels)
    target = shape.max().expand(2) if step.get("pad_to_square") else shape
    target = target.maximum(torch.tensor(step.get("size") or (0, 0)))
    divisor = step.get("size_divisor") or 1
    right, bottom = ((target + divisor - 1) // divisor * divisor - shape).unbind()
    value = step.get("pad_val", 0)
    value = torch.tensor(value["img"] if isinstance(value, Mapping) else value).view(-1, 1, 1)
    value = value.to(pixels)
    return pad(pixels - value, (0, right, 0, bottom)) + value  # type: ignore[arg-type]
