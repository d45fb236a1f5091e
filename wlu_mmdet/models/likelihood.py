"""Elementwise likelihoods of a target under a predicted mean and variance."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

# The gradient by the variance goes as (error / variance)^2. This keeps it finite in float32.
_MIN_VARIANCE = 1e-12

# Below this ln p, tanh(p) equals p in float64. Above the other bound, it equals 1.
_LOG_DENSITY_RANGE = (-20.0, 3.0)

# In standard deviations. Beyond this, an error is as likely the label's as the model's.
_MAX_PULL = 2.0


class _LowerBound(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, bound: float) -> Tensor:
        ctx.save_for_backward(values < bound)
        return values.clamp(min=bound)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (below,) = ctx.saved_tensors
        return grad.masked_fill(below & (grad > 0), 0), None


def lower_bound(values: Tensor, bound: float) -> Tensor:
    """Clamp from below, but keep the gradients that would lift a value back over the bound."""
    return _LowerBound.apply(values, bound) if values.requires_grad else values.clamp(min=bound)


def _promoted(mean: Tensor, variance: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Return the error and a safe variance, in float32 or better whatever the inputs are."""
    dtype = torch.promote_types(mean.dtype, torch.float32)
    return target.to(dtype) - mean.to(dtype), lower_bound(variance.to(dtype), _MIN_VARIANCE)


def gaussian_log_density(mean: Tensor, variance: Tensor, target: Tensor) -> Tensor:
    """Return ln N(target; mean, variance)."""
    error, variance = _promoted(mean, variance, target)
    return -0.5 * (error.square() / variance + variance.log() + math.log(2 * math.pi))


def nll_tanh(mean: Tensor, variance: Tensor, target: Tensor) -> Tensor:
    """Return -ln tanh(p), where p is the Gaussian density of the target.

    An outlier's p underflows, so its loss is taken from ln p and keeps its full gradient.

    >>> nll_tanh(torch.zeros(2), torch.tensor([1.0, 0.01]), torch.tensor([0.0, 3.0])).tolist()
    [0.9701..., 448.616...]
    """
    log_density = gaussian_log_density(mean, variance, target)
    low, high = _LOG_DENSITY_RANGE
    squashed = log_density.clamp(low, high).exp().tanh().log()
    return -torch.where(log_density < low, log_density, squashed)


def kl_smooth_l1(mean: Tensor, variance: Tensor, target: Tensor) -> Tensor:
    """Return Softer-NMS's loss: smoothL1(error) / variance + ln(variance) / 2."""
    error, variance = _promoted(mean, variance, target)
    distance = smooth_l1_loss(error, torch.zeros_like(error), reduction="none")
    return distance / variance + variance.log() / 2


def laplace_log_density(mean: Tensor, variance: Tensor, target: Tensor) -> Tensor:
    """Return the log density of the Laplace distribution with this mean and variance."""
    error, variance = _promoted(mean, variance, target)
    scale = (variance / 2).sqrt()
    return -error.abs() / scale - (2 * scale).log()


def standardised_pull(outputs: Tensor, mean: Tensor, variance: Tensor, target: Tensor) -> Tensor:
    """Return zeros, whose gradient by ``outputs`` is the error in standard deviations, up to 2.

    NLL-Tanh's own gradient is the error over the variance for an outlier, which takes up all that
    gradient clipping allows, and next to nothing for a box that is nearly right. This has the same
    sign and a steady size. ``mean`` must rise with ``outputs``; its slope is left out.

    >>> outputs, variance = torch.zeros(2, requires_grad=True), torch.tensor(0.25)
    >>> pull = standardised_pull(outputs, outputs, variance, torch.tensor([0.25, -9]))
    >>> torch.autograd.grad(pull.sum(), outputs)[0].tolist()
    [-0.5, 2.0]
    """
    error, variance = _promoted(mean.detach(), variance.detach(), target)
    return (outputs.detach() - outputs) * (error / variance.sqrt()).clamp(-_MAX_PULL, _MAX_PULL)
