"""Convert the parts of a calibration to and from the flat tensors that a file holds."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor


def flattened(parts: Mapping[str, Any], prefix: str = "") -> dict[str, Tensor]:
    """Return the tensors among ``parts``, and those of its named tuples as ``part.field``."""
    tensors: dict[str, Tensor] = {}
    for name, value in parts.items():
        if isinstance(value, Tensor):
            tensors[prefix + name] = value
        elif hasattr(value, "_fields"):
            tensors |= flattened(value._asdict(), f"{prefix}{name}.")
    return tensors


def restored(kind: Any, name: str, tensors: Mapping[str, Tensor]) -> Any:
    """Return the tensor or named tuple that :func:`flattened` stored as ``name``, or None."""
    if kind is Tensor:
        return tensors[name]
    if not any(key.startswith(f"{name}.") for key in tensors):
        return None
    fields = kind.__annotations__.items()
    return kind(*(restored(each, f"{name}.{field}", tensors) for field, each in fields))
