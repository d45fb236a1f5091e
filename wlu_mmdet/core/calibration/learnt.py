"""The fitted networks and residuals that give a detection its score, probability and intervals."""

import contextlib
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..boxes import box_area, box_sizes, edge_sizes, outwards
from ..coverage import Coverage
from ..table import BoxTable, ImageSizes
from .ensemble import Ensemble
from .features import MEASURES, Features, features_of
from .storage import flattened, restored

# Coverage is evened out over the classes, and over the bands between these bounds.
SIZE_BOUNDS, SCORE_BOUNDS = (16, 32, 96), (0.3, 0.7)
PROBABILITY_SIZES = (4, 8, 12, 16, 24, 32, 48, 64, 96, 192)  # every box counts, so bands are finer
SHIFT_UNIT, _MAX_SHIFT = 0.1, 0.3  # as shares of the box's size
_LOG_SCALE_RANGE = (math.log(1e-3), math.log(3))  # as shares of the box's size
_NETWORKS = ("ranker", "widths", "shifter")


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
    images: Tensor  # how many independent samples the residuals count as; see `Coverage.rank`
    shifter: Ensemble | None = None  # predicts each edge's outward shift, if edges are corrected
    corrections: Tensor | None = None  # (groups, 2) offset and slope for the probability's logit
    merged_corrections: Tensor | None = None  # the same again, after tiles have been merged
    _on_device: dict = field(default_factory=dict, repr=False, compare=False)

    @property
    def rescores(self) -> bool:
        """Whether it replaces the detector's scores with learnt ones."""
        return self.score_map.shape[1] > 0

    @property
    def upgrades(self) -> bool:
        """Whether it changes the detector's scores or boxes."""
        return self.rescores or self.shifter is not None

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
        qualities, logits = logits.unbind(1)
        if self.rescores:
            detections = detections.replace(scores=interpolate(qualities.sigmoid(), self.score_map))
        inputs, categories = measure_inputs(features, detections.labels)
        if self.shifter:
            shifts = self.shifter(inputs, categories).view(-1, 6)[:, :4]
            detections = shifted(detections, shifts, sizes)
        if self.corrections is not None:
            groups = groups_of(detections, sizes, PROBABILITY_SIZES)
            logits = recalibrated(logits, self.corrections, groups)

        outputs = self.widths(inputs, categories).view(-1, 6, 2)
        offsets = self.offsets[groups_of(detections, sizes).clamp(max=len(self.offsets) - 1)]
        factors = offsets.sum(dim=1).exp() * quantiles
        half_widths = scales_of(outputs, features.sizes) * factors[..., None]  # inward, outward
        # For x1 and y1, outward is the low end.
        half_widths = torch.cat([half_widths[:, :2].flip(2), half_widths[:, 2:]], dim=1)
        values = torch.cat([detections.bboxes, box_sizes(detections.bboxes)], dim=1)
        ends = torch.stack([values - half_widths[..., 0], values + half_widths[..., 1]], dim=2)
        limits = sizes.limits.index_select(0, detections.images)[:, [0, 1, 2, 3, 0, 1], None]
        ends = ends.relu().minimum(limits)  # labels end at the image's border too
        detections = detections.replace(
            probabilities=logits.sigmoid(), edge_intervals=ends[:, :4], size_intervals=ends[:, 4:]
        )
        return detections.sorted() if self.rescores else detections

    def tensors(self) -> dict[str, Tensor]:
        """Return what a file stores, by name."""
        return flattened(vars(self))

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "LearntCalibration":
        """Return the calibration that :meth:`tensors` came from."""
        networks = {name: restored(Ensemble, name, tensors) for name in _NETWORKS}
        others = {name: tensors[name] for name in ("score_map", "offsets", "errors", "images")}
        optional = {name: tensors.get(name) for name in ("corrections", "merged_corrections")}
        return cls(**networks, **others, **optional)  # type: ignore[arg-type]


def measure_inputs(features: Features, labels: Tensor, count: int = 6) -> tuple[Tensor, Tensor]:
    """Return (count * N, F) inputs and their categories, for the first ``count`` measures.

    So all measures share one network.
    """
    kinds = torch.arange(len(MEASURES), device=labels.device)
    one_hot = (kinds[:count, None] == kinds).float().expand(features.measures.size(0), -1, -1)
    inputs = [features.measures[:, :count], one_hot, features.boxes[:, None].expand(-1, count, -1)]
    return torch.cat(inputs, dim=2).flatten(0, 1), (labels[:, None] * 6 + kinds[:count]).flatten()


def shifted(detections: BoxTable, outputs: Tensor, sizes: ImageSizes) -> BoxTable:
    """Move the edges by the shifter's outputs, 4 for each detection, and keep them in the image."""
    shares = (outputs.reshape(-1, 4) * SHIFT_UNIT).clamp(-_MAX_SHIFT, _MAX_SHIFT)
    boxes = detections.bboxes + outwards(shares) * edge_sizes(detections.bboxes)
    limits = sizes.limits.index_select(0, detections.images)
    return detections.replace(bboxes=boxes.relu().minimum(limits))


def recalibrated(logits: Tensor, corrections: Tensor, groups: Tensor) -> Tensor:
    """Return (N,) logits with the offsets and slopes of their (N, 3) groups applied."""
    offsets, slopes = corrections[groups.clamp(max=len(corrections) - 1)].sum(dim=1).unbind(1)
    return logits * (1 + slopes) + offsets


def scales_of(outputs: Tensor, sizes: Tensor) -> Tensor:
    """Return (..., 2) scales in pixels. An output of 0 gives a typical scale: 14% of the size."""
    return (outputs - 2).clamp(*_LOG_SCALE_RANGE).exp() * sizes[..., None]


def groups_of(
    detections: BoxTable, sizes: ImageSizes, size_bounds: Sequence[int] = SIZE_BOUNDS
) -> Tensor:
    """Return each detection's (N, 3) groups, in one numbering: size band, score band and class."""
    areas = box_area(detections.bboxes * sizes.scales.index_select(0, detections.images))
    bounds = _bounds(tuple(size_bounds), areas.device)
    by_size, by_score = (
        (values[:, None] >= each).sum(dim=1)
        for values, each in zip((areas, detections.scores), bounds, strict=True)
    )
    first_score = len(size_bounds) + 1
    first_class = first_score + len(SCORE_BOUNDS) + 1
    groups: list = [by_size, by_score + first_score, detections.labels + first_class]
    return torch.stack(groups, dim=1)


@functools.cache
@torch.inference_mode(False)
def _bounds(sizes: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the bounds of areas and of scores. Copying them for each batch would stall a GPU."""
    return torch.tensor(sizes, device=device) ** 2.0, torch.tensor(SCORE_BOUNDS, device=device)


def interpolate(values: Tensor, knots: Tensor) -> Tensor:
    """Apply the piecewise linear function through (2, P) knots, the first of which is (0, 0)."""
    steps = knots[:, 1:] - knots[:, :-1]
    return (((values[:, None] - knots[0, :-1]) / steps[0]).clamp(0, 1) * steps[1]).sum(dim=1)
