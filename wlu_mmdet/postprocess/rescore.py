"""Scores that fall as a box's position gets less certain."""

from dataclasses import dataclass

from mmdet.registry import TASK_UTILS
from mmengine.structures import InstanceData

from .instances import best_first, replace, require_field


@TASK_UTILS.register_module()
@dataclass
class UncertaintyScore:
    """Multiply each score by ``delta / (delta + P)``, P being the product of its four variances.

    Args:
        delta: The product at which a score is halved. The best value depends on the model.
    """

    delta: float = 1e-5

    def __post_init__(self) -> None:
        if not self.delta > 0:
            raise ValueError(f"delta must be positive, not {self.delta}.")

    def __call__(self, instances: InstanceData) -> InstanceData:
        """Return the instances with their new scores, best first."""
        product = require_field(instances, "variances", self).float().prod(dim=1)
        return best_first(replace(instances, scores=instances.scores / (1 + product / self.delta)))
