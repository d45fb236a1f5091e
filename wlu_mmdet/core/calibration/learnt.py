"""The fitted networks and residuals that give a detection its score, probability and intervals."""

import contextlib
import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..boxes import box_area
from ..coverage import Coverage
from ..table import BoxTable, ImageSizes
from .ensemble import Ensemble
from .features import MEASURES, Features, features_of

# Coverage is evened out over the classes, and over the bands between these bounds.
SIZE_BOUNDS, SCORE_BOUNDS = (16, 32, 96), (0.3, 0.7)
_LOG_SCALE_RANGE = (math.log(1e-3), math.log(3))  # as shares of the box's size


@dataclass
class LearntCalibration:
    """interval = measure ± predicted scale * conformal quantile, with one scale for each side.

    The field names are those of the stored format.
    """

    ranker: Ensemble  # predicts two changes to the score's logit: for quality, and for probability
    widths: Ensemble  # predicts the logs of a measure's inward and outward scale
    score_map: Tensor  # (2, P) knots from quality to score; (2, 0) if scores are not changed
    offsets: Tensor  # (groups, 6) added to the log scales, for each size band, score band and class
    errors: Tensor  # (n, 8) sorted residuals over scales: 6 measures, the worst edge, worst size
    images: Tensor  # the number of images that the residuals come from
    _on_device: dict = field(default_factory=dict, repr=False, compare=False)

    @property
    def rescores(self) -> bool:
        """Whether it replaces the detector's scores with learnt ones."""
        return self.score_map.shape[1] > 0

    def quantiles(self, coverage: Coverage) -> Tensor:
        """Return the (6,) conformal quantiles of the measures."""
        row = self.errors[coverage.rank(len(self.errors), int(self.images))]
        return row[[6, 6, 6, 6, 7, 7]] if coverage.joint else row[:6]

    def annotate(self, detections: BoxTable, sizes: ImageSizes, coverage: Coverage) -> BoxTable:
        """Return sorted detections with ``probabilities``, intervals, and any learnt score."""
        device = detections.bboxes.device
        if (device, coverage) not in self._on_device:
            moved = self.from_tensors({k: v.to(device) for k, v in self.tensors().items()})
            self._on_device[device, coverage] = moved, self.quantiles(coverage).to(device)
        moved, quantiles = self._on_device[device, coverage]
        autocast = torch.is_autocast_enabled() or torch.is_autocast_cpu_enabled()
        with torch.autocast(device.type, enabled=False) if autocast else contextlib.nullcontext():
            return moved._annotate(detections, sizes, quantiles)

    def _annotate(self, detections: BoxTable, sizes: ImageSizes, quantiles: Tensor) -> BoxTable:
        features = features_of(detections, sizes)
        logits = self.ranker(features.boxes, detections.labels) + features.boxes[:, :1]
        qualities, probabilities = logits.sigmoid().unbind(1)
        if self.rescores:
            detections = detections.replace(scores=interpolate(qualities, self.score_map))

        outputs = self.widths(*width_inputs(features, detections.labels)).view(-1, 6, 2)
        offsets = self.offsets[groups_of(detections, sizes).clamp(max=len(self.offsets) - 1)]
        factors = offsets.sum(dim=1).exp() * quantiles
        half_widths = scales_of(outputs, features.sizes) * factors[..., None]  # inward, outward
        # For x1 and y1, outward is the low end.
        half_widths = torch.cat([half_widths[:, :2].flip(2), half_widths[:, 2:]], dim=1)
        values = torch.cat([detections.bboxes, features.sizes[:, :2]], dim=1)
        ends = torch.stack([values - half_widths[..., 0], values + half_widths[..., 1]], dim=2)
        limits = sizes.limits.index_select(0, detections.images)[:, [0, 1, 2, 3, 0, 1], None]
        ends = ends.relu().minimum(limits)  # labels end at the image's border too
        detections = detections.replace(
            probabilities=probabilities, edge_intervals=ends[:, :4], size_intervals=ends[:, 4:]
        )
        return detections.sorted() if self.rescores else detections

    def tensors(self) -> dict[str, Tensor]:
        """Return what a file stores, by name."""
        tensors: dict[str, Tensor] = {}
        for name, value in vars(self).items():
            if isinstance(value, Ensemble):
                tensors |= {f"{name}.{part}": each for part, each in value._asdict().items()}
            elif isinstance(value, Tensor):
                tensors[name] = value
        return tensors

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "LearntCalibration":
        """Return the calibration that :meth:`tensors` came from."""
        ranker, widths = (
            Ensemble(*(tensors[f"{name}.{part}"] for part in Ensemble._fields))
            for name in ("ranker", "widths")
        )
        others = {name: tensors[name] for name in ("score_map", "offsets", "errors", "images")}
        return cls(ranker, widths, **others)  # type: ignore[arg-type]


def width_inputs(features: Features, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return (6 N, F) inputs and (6 N,) categories, so that all measures share one network."""
    kinds = torch.arange(len(MEASURES), device=labels.device)
    one_hot = (kinds[:, None] == kinds).float().expand(features.measures.size(0), -1, -1)
    inputs = [features.measures, one_hot, features.boxes[:, None].expand(-1, len(MEASURES), -1)]
    return torch.cat(inputs, dim=2).flatten(0, 1), (labels[:, None] * 6 + kinds).flatten()


def scales_of(outputs: Tensor, sizes: Tensor) -> Tensor:
    """Return (..., 2) scales in pixels. An output of 0 gives a typical scale: 14% of the size."""
    return (outputs - 2).clamp(*_LOG_SCALE_RANGE).exp() * sizes[..., None]


def groups_of(detections: BoxTable, sizes: ImageSizes) -> Tensor:
    """Return each detection's (N, 3) rows of ``offsets``: its size band, score band and class."""
    areas = box_area(detections.bboxes * sizes.scales.index_select(0, detections.images))
    by_size = sum((areas >= bound**2).long() for bound in SIZE_BOUNDS)
    by_score = sum((detections.scores >= bound).long() for bound in SCORE_BOUNDS)
    first_score = len(SIZE_BOUNDS) + 1
    first_class = first_score + len(SCORE_BOUNDS) + 1
    groups: list = [by_size, by_score + first_score, detections.labels + first_class]
    return torch.stack(groups, dim=1)


def interpolate(values: Tensor, knots: Tensor) -> Tensor:
    """Apply the piecewise linear function through (2, P) knots, the first of which is (0, 0)."""
    steps = knots[:, 1:] - knots[:, :-1]
    return (((values[:, None] - knots[0, :-1]) / steps[0]).clamp(0, 1) * steps[1]).sum(dim=1)
