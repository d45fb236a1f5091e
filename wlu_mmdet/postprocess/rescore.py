"""Scores that fall as a box's position gets less certain."""

from dataclasses import dataclass

from mmdet.registry import TASK_UTILS
from mmengine.structures import InstanceData
from torch import Tensor

from ..core.boxes import edge_sizes
from ..core.table import BoxTable
from .instances import from_instances, to_instances

DELTAS = [10.0**power for power in range(-9, 0)]  # the values of delta that calibration tries


class Rescorer:
    """Base of the classes that ``test_cfg.rescore`` selects. Subclasses give ``factors``."""

    needs = "variances"

    def __call__(self, instances: InstanceData) -> InstanceData:
        """Return the instances with their new scores, best first."""
        return to_instances(self.apply(from_instances([instances])).sorted(), 1)[0]

    def apply(self, boxes: BoxTable) -> BoxTable:
        """Return the table with its new scores, in the same order."""
        return boxes.replace(scores=boxes.scores * self.factors(boxes))

    def factors(self, boxes: BoxTable) -> Tensor:
        """Return (N,) numbers to multiply the scores by, which leave them in [0, 1]."""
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

    def factors(self, boxes: BoxTable) -> Tensor:
        product = boxes.require("variances").float().prod(dim=1)
        return self.delta / (self.delta + product)


@TASK_UTILS.register_module()
class GaussianScore(Rescorer):
    """Gaussian YOLOv3's score: multiply by 1 minus the mean of the four standard deviations."""

    def factors(self, boxes: BoxTable) -> Tensor:
        return 1 - boxes.require("variances").float().sqrt().mean(dim=1)


@TASK_UTILS.register_module()
@dataclass
class EdgeScore(Rescorer):
    """Multiply each score's odds by ``exp(-strength * (u - neutral))``.

    u is the mean of the edges' stds over the box's size: a box loses IoU in proportion to it.
    With a typical u as ``neutral``, score thresholds keep their meaning.
    """

    strength: float = 4.0
    neutral: float = 0.0
    needs = "edge_stds"

    def __post_init__(self) -> None:
        if not self.strength >= 0:
            raise ValueError(f"strength must not be negative, but is {self.strength}.")

    def factors(self, boxes: BoxTable) -> Tensor:
        change = ((self.neutral - relative_stds(boxes)) * self.strength).exp()
        return change / (1 + boxes.scores * (change - 1)).clamp(min=1e-12)


def relative_stds(boxes: BoxTable) -> Tensor:
    """Return the (N,) mean over the edges of the standard deviation over the box's size."""
    return (boxes.require("edge_stds") / edge_sizes(boxes.bboxes)).mean(dim=1)
