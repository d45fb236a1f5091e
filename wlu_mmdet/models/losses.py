"""Box losses that train a variance along with each mean."""

from mmdet.models.losses import weight_reduce_loss
from mmdet.registry import MODELS
from torch import Tensor, nn

from .likelihood import (
    gaussian_log_density,
    kl_smooth_l1,
    laplace_log_density,
    nll_tanh,
    standardised_pull,
)


class LikelihoodLoss(nn.Module):
    """Base class of the box losses of ``GaussianYOLOV3Head``. Subclasses define ``elementwise``.

    Args:
        reduction: ``"none"``, ``"mean"`` or ``"sum"``. YOLOv3's configs sum their other losses.
        loss_weight: A factor on the result.
        beta: Weight each term by ``variance.detach() ** beta`` (beta-NLL; Seitzer et al., 2022).
            This keeps boxes with a small variance from dominating the gradient.
    """

    def __init__(self, reduction: str = "sum", loss_weight: float = 1.0, beta: float = 0) -> None:
        super().__init__()
        self.reduction = reduction
        self.loss_weight = loss_weight
        self.beta = beta

    def elementwise(self, mean: Tensor, variance: Tensor, target: Tensor) -> Tensor:
        """Return the unreduced loss, in the shape of the inputs."""
        raise NotImplementedError

    def forward(
        self,
        mean: Tensor,
        variance: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        avg_factor: float | None = None,
        reduction_override: str | None = None,
        outputs: Tensor | None = None,
    ) -> Tensor:
        """Return the weighted and reduced loss.

        Args:
            mean: (N, D) predicted means.
            variance: (N, D) predicted variances.
            target: (N, D).
            weight: A weight for each term, broadcastable to (N, D).
            avg_factor: If given, the sum of the terms is divided by this number.
            reduction_override: Replaces ``reduction`` for this call.
            outputs: (N, D) the network outputs that ``mean`` was computed from. If given, their
                gradient comes from ``standardised_pull``, and only the variances get the true
                gradient of the loss. The value of the loss does not change.
        """
        reduction = reduction_override or self.reduction
        if avg_factor is not None and reduction == "sum":
            reduction = "mean"
        elif avg_factor is None and reduction == "mean" and not mean.numel():
            reduction = "sum"  # the mean of an empty tensor is NaN
        loss = self.elementwise(mean if outputs is None else mean.detach(), variance, target)
        if self.beta:
            loss = loss * variance.detach() ** self.beta
        if outputs is not None:
            loss = loss + standardised_pull(outputs, mean, variance, target)
        return self.loss_weight * weight_reduce_loss(loss, weight, reduction, avg_factor)


@MODELS.register_module()
class NLLTanhLoss(LikelihoodLoss):
    """YOLO-wLU's loss: -ln tanh(p), where p is the Gaussian density of the target."""

    def elementwise(self, mean: Tensor, variance: Tensor, target: Tensor) -> Tensor:
        """Return -ln tanh(p) for each element."""
        return nll_tanh(mean, variance, target)


@MODELS.register_module()
class GaussianNLLLoss(LikelihoodLoss):
    """Gaussian YOLOv3's loss: -ln p, where p is the Gaussian density of the target."""

    def elementwise(self, mean: Tensor, variance: Tensor, target: Tensor) -> Tensor:
        """Return -ln p for each element."""
        return -gaussian_log_density(mean, variance, target)


@MODELS.register_module()
class LaplaceNLLLoss(LikelihoodLoss):
    """-ln p, where p is the Laplace density of the target. It is robust to outliers."""

    def elementwise(self, mean: Tensor, variance: Tensor, target: Tensor) -> Tensor:
        """Return -ln p for each element."""
        return -laplace_log_density(mean, variance, target)


@MODELS.register_module()
class KLLoss(LikelihoodLoss):
    """Softer-NMS's loss. For residuals up to 1, it equals ``GaussianNLLLoss`` minus a constant."""

    def elementwise(self, mean: Tensor, variance: Tensor, target: Tensor) -> Tensor:
        """Return :func:`kl_smooth_l1` for each element."""
        return kl_smooth_l1(mean, variance, target)
