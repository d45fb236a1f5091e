"""Detect checkpoints that do not fit a model.

Such a checkpoint is a valid start for training, so loading it is not an error. But until the model
has been trained, prediction raises an error if the last checkpoint left any weight unloaded.
MMEngine would only log a warning, and predict with random weights.
"""

import re
from typing import Any

from mmdet.models import RPN
from torch import nn

_STATISTICS = r"\.running_(mean|var)$"  # of batch norm; a model can do without its other buffers


class LoadCheck:
    """Records which parameters of ``module`` the last checkpoint failed to load."""

    def __init__(self, module: nn.Module) -> None:
        self.clear()
        module._register_load_state_dict_pre_hook(self._watch, with_module=True)

    def clear(self) -> None:
        """Forget the last checkpoint, because training has begun."""
        self.names: set[str] = set()
        self.missing: list[str] = []
        self.errors: list[str] = []

    def _watch(self, module: nn.Module, state_dict: dict, prefix: str, *reports: Any) -> None:
        # torch and MMEngine fill these two lists as they go on to load the module's children.
        *_, self.missing, _, self.errors = reports
        statistics = [name for name, _ in module.named_buffers() if re.search(_STATISTICS, name)]
        self.names = {prefix + name for name in [*dict(module.named_parameters()), *statistics]}

    def require_filled(self) -> None:
        """Raise ``RuntimeError`` if a weight was missing or of another shape in the checkpoint."""
        if not self.names:
            return
        problems = [f"It lacks {name}." for name in self.missing if name in self.names]
        for error in self.errors:
            name, _, shapes = error.removeprefix("size mismatch for ").partition(": ")
            if name in self.names:
                problems.insert(0, f"{name} has another shape: {shapes}")
        if problems:
            raise RuntimeError(
                f"The checkpoint does not fit the config. {problems[0]} Is it of another head, or "
                "another number of classes? Use its own config, or train from it with load_from."
            )
        self.clear()


def class_counts(model: nn.Module) -> list[tuple[str, int]]:
    """Return the name and the number of classes of each head that classifies final boxes."""
    if isinstance(model, RPN) or hasattr(model, "language_model"):
        return []  # proposals have no class, and a text prompt defines the classes
    return [
        (name, module.num_classes)
        for name, module in model.named_modules()
        if re.search(r"bbox_head(\.\d+)?$", name) and hasattr(module, "num_classes")
    ]
