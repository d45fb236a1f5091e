"""One fitted model that gives each detection a score, a probability and intervals."""

import contextlib
import math
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor

from ..coverage import Coverage, relative_widths
from ..table import BoxTable, ImageSizes
from .ensemble import Ensemble
from .features import MEASURES, Features, features_of

# The groups whose coverage is evened out, beside the classes.
SIZE_BOUNDS, SCORE_BOUNDS = (16, 32, 96), (0.3, 0.7)
_LOG_UNITS = (math.log(1e-3), math.log(3))  # as shares of the box's size


@dataclass
class LearntCalibration:
    """An interval reaches inwards and outwards from its measure, by a unit times a factor.

    The units come from a network and an offset for each group. The factors are conformal.
    """

    ranker: Ensemble  # -> changes to the score's logit: for the box's quality, and for a match
    widths: Ensemble  # -> the logs of a measure's inward and outward unit
    score_map: Tensor  # (2, P) knots from quality to score; (2, 0) if scores stay as they are
    offsets: Tensor  # (groups, 6) to those logs; the rows are sizes, scores and classes
    errors: Tensor  # (n, 8) in units, each column sorted: the measures, the worst edge, worst size
    images: Tensor  # how many those errors come from
    _copies: dict = field(default_factory=dict, repr=False, compare=False)  # for other devices

    def annotate(self, detections: BoxTable, sizes: ImageSizes, coverage: Coverage) -> BoxTable:
        """Add ``probabilities`` and both kinds of interval, and set the learnt score."""
        device = detections.bboxes.device
        halved = torch.is_autocast_enabled() or torch.is_autocast_cpu_enabled()
        with torch.autocast(device.type, enabled=False) if halved else contextlib.nullcontext():
            return self._annotate(detections, sizes, *self._on(device, coverage))

    @staticmethod
    def _annotate(
        detections: BoxTable, sizes: ImageSizes, own: "LearntCalibration", factors: Tensor
    ) -> BoxTable:
        features = features_of(detections, sizes)
        logits = own.ranker(features.boxes, detections.labels) + features.boxes[:, :1]
        qualities, probabilities = logits.sigmoid().unbind(1)
        rescores = own.score_map.shape[1] > 0
        if rescores:
            detections = detections.replace(scores=mapped(qualities, own.score_map))

        logs = own.widths(*width_inputs(features, detections.labels)).view(-1, 6, 2)
        offsets = own.offsets[groups_of(detections, sizes).clamp(max=len(own.offsets) - 1)]
        reaches = units_of(logs, features.sizes) * (offsets.sum(dim=1).exp() * factors)[..., None]
        # Outwards is down for x1 and y1. Intervals end at the image's border, as labels do.
        reaches = torch.cat([reaches[:, :2].flip(2), reaches[:, 2:]], dim=1)
        values = torch.cat([detections.bboxes, features.sizes[:, :2]], dim=1)
        limits = sizes.limits.index_select(0, detections.images)[:, [0, 1, 2, 3, 0, 1], None]
        ends = torch.stack([values - reaches[..., 0], values + reaches[..., 1]], dim=2)
        ends = ends.relu().minimum(limits)
        detections = detections.replace(
            probabilities=probabilities, edge_intervals=ends[:, :4], size_intervals=ends[:, 4:]
        )
        return detections[detections.best_first(detections.indices())] if rescores else detections

    def factors(self, coverage: Coverage) -> Tensor:
        """Return the (6,) conformal factors."""
        row = self.errors[coverage.rank(len(self.errors), int(self.images))]
        return row[[6, 6, 6, 6, 7, 7]] if coverage.joint else row[:6]

    def describe(self, coverage: Coverage) -> dict[str, Any]:
        return relative_widths(coverage, len(self.errors), lambda each: self.factors(each)[:4])

    def tensors(self) -> dict[str, Tensor]:
        flat: dict[str, Tensor] = {}
        for name, value in vars(self).items():
            if isinstance(value, Ensemble):
                flat |= {f"{name}.{part}": each for part, each in value._asdict().items()}
            elif isinstance(value, Tensor):
                flat[name] = value
        return flat

    @classmethod
    def from_tensors(cls, flat: dict[str, Tensor]) -> "LearntCalibration":
        networks = [
            Ensemble(*(flat[f"{name}.{part}"] for part in Ensemble._fields))
            for name in ("ranker", "widths")
        ]
        return cls(*networks, *(flat[each.name] for each in fields(cls)[2:-1]))  # type: ignore

    def _on(self, device: torch.device, coverage: Coverage) -> tuple["LearntCalibration", Tensor]:
        if (device, coverage) not in self._copies:
            moved = {name: value.to(device) for name, value in self.tensors().items()}
            factors = self.factors(coverage).to(device)
            self._copies[device, coverage] = self.from_tensors(moved), factors
        return self._copies[device, coverage]


def width_inputs(features: Features, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Give each measure a row of its own, so that all six share one network: (N * 6, ...)."""
    kinds = torch.arange(len(MEASURES), device=labels.device)
    flags = (kinds[:, None] == kinds).float().expand(features.measures.size(0), -1, -1)
    inputs = [features.measures, flags, features.boxes[:, None].expand(-1, len(MEASURES), -1)]
    return torch.cat(inputs, dim=2).flatten(0, 1), (labels[:, None] * 6 + kinds).flatten()


def units_of(logs: Tensor, sizes: Tensor) -> Tensor:
    """From the network's (..., 2) outputs to units in pixels. At 0, they are typical ones."""
    return (logs - 2).clamp(*_LOG_UNITS).exp() * sizes[..., None]


def groups_of(detections: BoxTable, sizes: ImageSizes) -> Tensor:
    """Number each detection's (N, 3) groups: by its size at the input, its score and its class."""
    scaled = detections.bboxes * sizes.scales.index_select(0, detections.images)
    areas = (scaled[:, 2] - scaled[:, 0]) * (scaled[:, 3] - scaled[:, 1])
    by_size = sum((areas >= bound**2).long() for bound in SIZE_BOUNDS)
    by_score = sum((detections.scores >= bound).long() for bound in SCORE_BOUNDS)
    first_score = len(SIZE_BOUNDS) + 1
    first_class = first_score + len(SCORE_BOUNDS) + 1
    groups: Any = [by_size, by_score + first_score, detections.labels + first_class]
    return torch.stack(groups, dim=1)


def mapped(values: Tensor, knots: Tensor) -> Tensor:
    """Apply the piecewise linear function through (2, P) knots, the first of which is (0, 0)."""
    steps = knots[:, 1:] - knots[:, :-1]
    return (((values[:, None] - knots[0, :-1]) / steps[0]).clamp(0, 1) * steps[1]).sum(dim=1)
