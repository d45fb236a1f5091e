"""Fit a ``Calibration`` to detections whose objects are known."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..postprocess import BoxTable, ImageSizes
from ..postprocess.coverage import Coverage
from .linear import STD_FEATURE, Calibration, edge_features, outwards

_QUANTILE = 0.95  # of the error on either side, which the units are fitted to
_PRIOR_STRENGTH = 3.0  # in boxes; it decides only where there are few


class Matched(NamedTuple):
    """The detections that match an object at IoU 0.5."""

    detections: BoxTable
    sizes: ImageSizes
    errors: Tensor  # (N, 4) the object's edges less the detection's


def fit_calibration(tuning: Matched, held_out: Matched, coverage: Coverage) -> Calibration:
    """Learn each edge's unit on ``tuning``, and record the errors in units on ``held_out``.

    Coverage rests on ``held_out`` alone, so it must have chosen nothing.
    """
    coverage.rank(len(held_out.errors))  # raises if they are too few
    features, sizes = edge_features(tuning.detections, tuning.sizes)
    growth = outwards(tuning.errors) / sizes
    weights = 1 / (1 + growth + growth.roll(2, dims=1)).clamp(min=0.5)  # by the true size
    sides = [_fit_side(features, sign * growth, weights) for sign in (-1, 1)]
    calibration = Calibration(torch.stack(sides, dim=1), torch.empty(0))
    units = calibration.units(held_out.detections, held_out.sizes)
    in_units = (held_out.errors[..., None] / units).amax(dim=2)
    calibration.errors = torch.cat([in_units, in_units.amax(1, keepdim=True)], dim=1).sort(0).values
    return calibration


@torch.enable_grad()
def _fit_side(features: Tensor, errors: Tensor, weights: Tensor) -> Tensor:
    """Regress the log of a high quantile of the (N, 4) relative errors on the features."""
    prior = torch.zeros(features.size(2))
    prior[STD_FEATURE] = 0.5
    if not len(errors):
        return prior
    means = torch.cat([torch.zeros(1), features[..., 1:].mean(dim=(0, 1))])
    typical = errors.abs().mean().clamp(min=1e-6)
    prior[0] = (2 * typical).log()
    coefficients = prior.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([coefficients], max_iter=80, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        over = (errors - ((features - means) @ coefficients).clamp(max=5).exp()) / typical
        pinball = torch.maximum(_QUANTILE * over, (_QUANTILE - 1) * over).mul(weights).mean()
        total = pinball + _PRIOR_STRENGTH / len(errors) * (coefficients - prior).square().sum()
        total.backward()
        return total

    optimizer.step(loss)
    fitted = coefficients.detach()
    fitted[0] -= means @ fitted
    return fitted
