"""Box losses that train a variance along with each mean."""

from mmdet.models.losses import weight_reduce_loss
from mmdet.registry import MODELS
from torch import Tensor, nn

from ..ops import nll_tanh


class LikelihoodLoss(nn.Module):
    """Base of the box losses that ``GaussianYOLOV3Head`` takes. Subclasses give ``elementwise``.

    Args:
        reduction: ``"none"``, ``"mean"`` or ``"sum"``. YOLOv3's configs sum their other losses.
        loss_weight: A factor on the result.
    """

    def __init__(self, reduction: str = "sum", loss_weight: float = 1.0) -> None:
        super().__init__()
        self.reduction = reduction
        self.loss_weight = loss_weight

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
    ) -> Tensor:
        """Weigh and reduce the elementwise loss. An ``avg_factor`` divides its sum."""
        reduction = reduction_override or self.reduction
        if avg_factor is not None and reduction == "sum":
            reduction = "mean"
        elif avg_factor is None and reduction == "mean" and not mean.numel():
            reduction = "sum"  # the mean of nothing is NaN
        loss = self.elementwise(mean, variance, target)
        return self.loss_weight * weight_reduce_loss(loss, weight, reduction, avg_factor)


@MODELS.register_module()
class NLLTanhLoss(LikelihoodLoss):
    """YOLO-wLU's loss: -ln tanh(p), where p is the Gaussian density of the target."""

    def elementwise(self, mean: Tensor, variance: Tensor, target: Tensor) -> Tensor:
        return nll_tanh(mean, variance, target)
