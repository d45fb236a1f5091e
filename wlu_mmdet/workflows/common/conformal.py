"""Fit a ``Calibration`` to a model's outputs."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...postprocess import Fields, PostProcessor
from ...postprocess.intervals import STD_CLUE, Calibration, edge_clues, outwards
from .outputs import Outputs

_QUANTILE = 0.95  # of the error on either side, which the units are fitted to
_PRIOR_STRENGTH = 3.0  # in boxes; it decides only where there are few


def fit_calibration(tuning: Outputs, held_out: Outputs, test_cfg: Mapping[str, Any]) -> Calibration:
    """Learn each edge's unit on ``tuning``, and record the errors in units on ``held_out``.

    Coverage rests on ``held_out`` alone, so it must have chosen nothing.
    """
    coverage = PostProcessor(test_cfg).coverage
    found, errors = _matched(held_out, test_cfg)
    coverage.rank(len(errors))  # raises if they are too few

    examples, example_errors = _matched(tuning, test_cfg)
    clues, sizes = edge_clues(examples, tuning.frames)
    growth = outwards(example_errors) / sizes
    weights = 1 / (1 + growth + growth.roll(2, dims=1)).clamp(min=0.5)  # by the true size
    sides = [_fit_side(clues, sign * growth, weights) for sign in (-1, 1)]
    calibration = Calibration(torch.stack(sides, dim=1), torch.empty(0))
    in_units = (errors[..., None] / calibration.units(found, held_out.frames)).amax(dim=2)
    calibration.errors = torch.cat([in_units, in_units.amax(1, keepdim=True)], dim=1).sort(0).values
    return calibration


def _matched(outputs: Outputs, test_cfg: Mapping[str, Any]) -> tuple[Fields, Tensor]:
    """Return the detections that match an object at IoU 0.5, and their (N, 4) errors."""
    found, objects = outputs.match(test_cfg, [0.5]).pairs()
    errors = objects["bboxes"].clip(0, found["limits"]) - found["bboxes"]
    fields = {name: torch.from_numpy(values) for name, values in found.items()}
    return fields, torch.from_numpy(errors).float()


@torch.enable_grad()
def _fit_side(clues: Tensor, errors: Tensor, weights: Tensor) -> Tensor:
    """Regress the log of a high quantile of the (N, 4) relative errors on the clues."""
    prior = torch.zeros(clues.size(2))
    prior[STD_CLUE] = 0.5
    if not len(errors):
        return prior
    means = torch.cat([torch.zeros(1), clues[..., 1:].mean(dim=(0, 1))])
    typical = errors.abs().mean().clamp(min=1e-6)
    prior[0] = (2 * typical).log()
    coefficients = prior.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([coefficients], max_iter=80, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        over = (errors - ((clues - means) @ coefficients).clamp(max=5).exp()) / typical
        pinball = torch.maximum(_QUANTILE * over, (_QUANTILE - 1) * over).mul(weights).mean()
        total = pinball + _PRIOR_STRENGTH / len(errors) * (coefficients - prior).square().sum()
        total.backward()
        return total

    optimizer.step(loss)
    fitted = coefficients.detach()
    fitted[0] -= means @ fitted
    return fitted
