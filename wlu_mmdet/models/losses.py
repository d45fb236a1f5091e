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
    """Base of the box losses that ``GaussianYOLOV3Head`` takes. Subclasses give ``elementwise``.

    Args:
        reduction: ``"none"``, ``"mean"`` or ``"sum"``. YOLOv3's configs sum their other losses.
        loss_weight: A factor on the result.
        beta: Weigh each term by its variance to this power, without a gradient through the weight
            (beta-NLL; Seitzer et al., 2022). That keeps certain boxes from drowning out the rest.
    """

    def __init__(self, reduction: str = "sum", loss_weight: float = 1.0, beta: float = 0) -> None:
        super().__init__()
        self.reduction = reduction
        self.loss_weight = loss_weight
        self.beta = beta

    def elementwise(self, mean: Tensor, variance: Tensor, target: Tensor) -> Tensor:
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
        """Weigh and reduce the elementwise loss. An ``avg_factor`` divides its sum.

        Given the network's ``outputs`` behind the means, those learn by ``standardised_pull``,
        and only the variances by the loss's own gradient. The value is the same.
        """
        reduction = reduction_override or self.reduction
        if avg_factor is not None and reduction == "sum":
            reduction = "mean"
        elif avg_factor is None and reduction == "mean" and not mean.numel():
            reduction = "sum"  # the mean of nothing is NaN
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
        return nll_tanh(mean, variance, target)


@MODELS.register_module()
class GaussianNLLLoss(LikelihoodLoss):
    """Gaussian YOLOv3's loss: -ln p, where p is the Gaussian density of the target."""

    def elementwise(self, mean: Tensor, variance: Tensor, target: Tensor) -> Tensor:
        return -gaussian_log_density(mean, variance, target)


@MODELS.register_module()
class LaplaceNLLLoss(LikelihoodLoss):
    """-ln p, where p is the Laplace density of the target. Outliers pull no harder than others."""

    def elementwise(self, mean: Tensor, variance: Tensor, target: Tensor) -> Tensor:
        return -laplace_log_density(mean, variance, target)


@MODELS.register_module()
class KLLoss(LikelihoodLoss):
    """Softer-NMS's loss. Up to an error of 1, it is ``GaussianNLLLoss`` less a constant."""

    def elementwise(self, mean: Tensor, variance: Tensor, target: Tensor) -> Tensor:
        return kl_smooth_l1(mean, variance, target)
