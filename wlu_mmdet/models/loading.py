"""The one rule for checkpoints that do not fit a model.

Such a checkpoint is a fine start for training, so loading it is no error. But until the model has
trained, it refuses to predict with any weight that the last checkpoint did not fill. MMEngine
would log a line, and return junk.
"""

import re
from typing import Any

from mmdet.models import RPN
from torch import nn


class LoadCheck:
    """Watches what is loaded into ``module``."""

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
        self.names = {prefix + name for name, _ in module.named_parameters()}

    def require_filled(self) -> None:
        """Raise ``RuntimeError`` if the last checkpoint left out a weight, or had another shape."""
        if not self.names:
            return
        faults = [f"It lacks {name}." for name in self.missing if name in self.names]
        for error in self.errors:
            name, _, shapes = error.removeprefix("size mismatch for ").partition(": ")
            if name in self.names:
                faults.insert(0, f"{name} has another shape: {shapes}")
        if faults:
            raise RuntimeError(
                f"The checkpoint does not fit the config. {faults[0]} Is it of another head, or "
                "another number of classes? Use its own config, or train from it with load_from."
            )
        self.clear()


def class_counts(model: nn.Module) -> list[tuple[str, int]]:
    """List the heads that classify final boxes, with their numbers of classes."""
    if isinstance(model, RPN) or hasattr(model, "language_model"):
        return []  # proposals have no class, and a prompt brings its own
    heads = [each for each in model.named_modules() if re.search(r"bbox_head(\.\d+)?$", each[0])]
    return [(name, head.num_classes) for name, head in heads if hasattr(head, "num_classes")]
