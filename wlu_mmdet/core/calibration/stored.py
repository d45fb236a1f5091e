"""A calibration together with what it is valid for, and its form in a checkpoint."""

import contextlib
import json
from dataclasses import dataclass
from typing import Any

import torch
from mmengine.config import Config
from torch import Tensor

from ...engine.configs.text import parse_config
from ...models.validity import plain, settings_of
from .learnt import LearntCalibration
from .linear import LinearCalibration

FORMAT_VERSION = 2
_PREFIX = "calibration."
Calibration = LearntCalibration | LinearCalibration


@dataclass
class StoredCalibration:
    """A calibration, with the checksum of the weights and the settings that it was fitted with."""

    calibration: Calibration | None  # none only while `wlu upgrade` is at work
    checksum: int
    settings: dict[str, Any]

    def to_state(self) -> dict[str, Tensor]:
        assert self.calibration
        text = json.dumps(dict(checksum=self.checksum, settings=self.settings)).encode()
        state = dict(
            format_version=torch.tensor(FORMAT_VERSION),
            **self.calibration.tensors(),
            valid_for=torch.tensor(list(text), dtype=torch.uint8),
        )
        return {_PREFIX + name: value for name, value in state.items()}

    @classmethod
    def pop_from(cls, state_dict: dict[str, Tensor], prefix: str) -> "StoredCalibration | None":
        prefix += _PREFIX
        keys = [key for key in state_dict if key.startswith(prefix)]
        state = {key.removeprefix(prefix): state_dict.pop(key).cpu() for key in keys}
        if not state:
            return None
        if (version := int(state["format_version"])) > FORMAT_VERSION:
            raise ValueError(
                f"The checkpoint's calibration has format {version}, but this release reads "
                f"up to {FORMAT_VERSION}. Upgrade wlu_mmdet."
            )
        valid_for = json.loads(bytes(state["valid_for"].tolist()))
        if version == 1:
            flat = plain(valid_for["settings"])
            pipeline = (
                {"pipeline": dict(resizing=flat.pop("resizing"))} if "resizing" in flat else {}
            )
            valid_for["settings"] = dict(test_cfg=flat, **pipeline)
        if "coefficients" in state:
            return cls(LinearCalibration(state["coefficients"], state["errors"]), **valid_for)
        return cls(LearntCalibration.from_tensors(state), **valid_for)


def migrate(checkpoint: Any) -> Any:
    """Bring a loaded checkpoint's calibration up to ``FORMAT_VERSION``, in place.

    Version 1 did not record the model's settings, but has them in the config beside it.
    """
    state = checkpoint.get("state_dict") if isinstance(checkpoint, dict) else None
    if not isinstance(state, dict) or int(state.get(f"{_PREFIX}format_version", 0)) != 1:
        return checkpoint
    stored = StoredCalibration.pop_from(state, "")
    assert stored
    with contextlib.suppress(KeyError, ValueError):  # someone took the config out
        names = ("model", "test_dataloader", "val_dataloader")
        cfg = Config(parse_config(checkpoint["meta"]["cfg"], names))
        stored.settings |= settings_of(cfg["model"], cfg["model"]["test_cfg"], cfg)
    state.update(stored.to_state())
    return checkpoint
