"""Scores that fall as a box's position gets less certain."""

from dataclasses import dataclass

from mmdet.registry import TASK_UTILS
from mmengine.structures import InstanceData
from torch import Tensor

from .fields import Fields, best_first, on_instances, require_field, take


class Rescorer:
    """Base of the classes that ``test_cfg.rescore`` selects. Subclasses give ``factors``."""

    def __call__(self, instances: InstanceData) -> InstanceData:
        """Return the instances with their new scores, best first."""

        def rescored(found: Fields) -> Fields:
            found = self.apply(found)
            return take(found, best_first(found, found["rows"]))

        return on_instances(rescored, instances)

    def apply(self, found: Fields) -> Fields:
        return {**found, "scores": found["scores"] * self.factors(found)}

    def factors(self, found: Fields) -> Tensor:
        """Return (N,) numbers in [0, 1] to multiply the scores by."""
        raise NotImplementedError


@TASK_UTILS.register_module()
@dataclass
class UncertaintyScore(Rescorer):
    """Multiply each score by ``delta / (delta + P)``, P being the product of its four variances.

    Args:
        delta: The product at which a score is halved. The best value depends on the model.
    """

    delta: float = 1e-5

    def __post_init__(self) -> None:
        if not self.delta > 0:
            raise ValueError(f"delta must be positive, not {self.delta}.")

    def factors(self, found: Fields) -> Tensor:
        product = require_field(found, "variances", self).float().prod(dim=1)
        return self.delta / (self.delta + product)
