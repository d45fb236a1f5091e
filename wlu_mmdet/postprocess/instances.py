"""Small operations on ``InstanceData``. Each returns a new one and leaves its input alone."""

from mmengine.structures import InstanceData
from torch import Tensor


def replace(instances: InstanceData, **fields: Tensor) -> InstanceData:
    """Set some fields and keep the others."""
    return instances.new(**{**dict(instances.items()), **fields})


def best_first(instances: InstanceData) -> InstanceData:
    """Sort by falling score. Ties keep their order."""
    return instances[instances.scores.argsort(descending=True, stable=True)]


def finite(instances: InstanceData) -> InstanceData:
    """Drop the instances with a NaN or an infinity in their box or score."""
    return instances[instances.bboxes.isfinite().all(dim=1) & instances.scores.isfinite()]


def larger_than(instances: InstanceData, size: float) -> InstanceData:
    """Keep the instances whose width and height both exceed ``size``."""
    boxes = instances.bboxes
    return instances[(boxes[:, 2:] - boxes[:, :2] > size).all(dim=1)]


def first(instances: InstanceData, count: int) -> InstanceData:
    """Keep the first ``count`` instances, or all of them if ``count`` is negative."""
    return instances[: count if count >= 0 else None]


def require_field(instances: InstanceData, name: str, user: object) -> Tensor:
    """Return a field that only heads with uncertainty predict."""
    if name not in instances:
        raise ValueError(
            f"{type(user).__name__} needs `{name}`, which this head does not predict. "
            "Use GaussianYOLOV3Head, or take it out of test_cfg."
        )
    return instances[name]
