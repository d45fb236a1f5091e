"""Elementwise likelihoods of a target under a predicted mean and variance."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import smooth_l1_loss

# d loss / d variance grows as (residual / variance)^2. This bound keeps it finite in float32.
_MIN_VARIANCE = 1e-12

# In float64, tanh(p) equals p if ln p is below this range, and equals 1 if ln p is above it.
_LOG_DENSITY_RANGE = (-20.0, 3.0)

# In standard deviations. A larger residual is as likely to come from the label as from the model.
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
    """Return ``values.clamp(min=bound)``, but keep gradients that would raise a clamped value."""
    return _LowerBound.apply(values, bound) if values.requires_grad else values.clamp(min=bound)


def _promoted(mean: Tensor, variance: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Return the residual and the clamped variance, in at least float32."""
    dtype = torch.promote_types(mean.dtype, torch.float32)
    return target.to(dtype) - mean.to(dtype), lower_bound(variance.to(dtype), _MIN_VARIANCE)


def gaussian_log_density(mean: Tensor, variance: Tensor, target: Tensor) -> Tensor:
    """Return ln N(target; mean, variance)."""
    residual, variance = _promoted(mean, variance, target)
    return -0.5 * (residual.square() / variance + variance.log() + math.log(2 * math.pi))


def nll_tanh(mean: Tensor, variance: Tensor, target: Tensor) -> Tensor:
    """Return -ln tanh(p), where p is the Gaussian density of the target.

    For an outlier, p underflows. The loss is then computed from ln p, and keeps its gradient.

    >>> nll_tanh(torch.zeros(2), torch.tensor([1.0, 0.01]), torch.tensor([0.0, 3.0])).tolist()
    [0.9701..., 448.616...]
    """
    log_density = gaussian_log_density(mean, variance, target)
    low, high = _LOG_DENSITY_RANGE
    squashed = log_density.clamp(low, high).exp().tanh().log()
    return -torch.where(log_density < low, log_density, squashed)


def kl_smooth_l1(mean: Tensor, variance: Tensor, target: Tensor) -> Tensor:
    """Return Softer-NMS's loss: smoothL1(target - mean) / variance + ln(variance) / 2."""
    residual, variance = _promoted(mean, variance, target)
    distance = smooth_l1_loss(residual, torch.zeros_like(residual), reduction="none")
    return distance / variance + variance.log() / 2


def laplace_log_density(mean: Tensor, variance: Tensor, target: Tensor) -> Tensor:
    """Return the log density of the Laplace distribution with this mean and variance."""
    residual, variance = _promoted(mean, variance, target)
    scale = (variance / 2).sqrt()
    return -residual.abs() / scale - (2 * scale).log()


def standardised_pull(outputs: Tensor, mean: Tensor, variance: Tensor, target: Tensor) -> Tensor:
    """Return zeros whose gradient with respect to ``outputs`` is (mean - target) / std, clipped.

    The gradient is clipped to [-2, 2]. It replaces the gradient of NLL-Tanh, which has the same
    sign but an unsteady size: (mean - target) / variance for an outlier, which then dominates
    after gradient clipping, and almost zero for an accurate box.

    ``mean`` must be an increasing function of ``outputs``. Its derivative is ignored.

    >>> outputs, variance = torch.zeros(2, requires_grad=True), torch.tensor(0.25)
    >>> pull = standardised_pull(outputs, outputs, variance, torch.tensor([0.25, -9]))
    >>> torch.autograd.grad(pull.sum(), outputs)[0].tolist()
    [-0.5, 2.0]
    """
    residual, variance = _promoted(mean.detach(), variance.detach(), target)
    return (outputs.detach() - outputs) * (residual / variance.sqrt()).clamp(-_MAX_PULL, _MAX_PULL)
