"""A calibration together with what it is valid for, and its form in a checkpoint."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from mmengine.config import Config
from torch import Tensor

from ..data.pipelines import resizing_steps
from ..postprocess.intervals import Calibration

FORMAT_VERSION = 1
_PREFIX = "calibration."


@dataclass
class Certificate:
    """A calibration, with the checksum of the weights and the settings that it was fitted with."""

    calibration: Calibration
    checksum: int
    settings: dict[str, Any]

    def changes(self, test_cfg: Mapping[str, Any], cfg: Config | None) -> list[str]:
        """Name the settings that differ from ours. Resizing is compared if ``cfg`` is known."""
        now = settings_of(test_cfg, cfg)
        names = (now.keys() | self.settings.keys()) - ({"resizing"} if cfg is None else set())
        return sorted(name for name in names if now.get(name) != self.settings.get(name))

    def to_state(self) -> dict[str, Tensor]:
        text = json.dumps(dict(checksum=self.checksum, settings=self.settings)).encode()
        state = dict(
            format_version=torch.tensor(FORMAT_VERSION),
            coefficients=self.calibration.coefficients,
            errors=self.calibration.errors,
            valid_for=torch.tensor(list(text), dtype=torch.uint8),
        )
        return {_PREFIX + name: value for name, value in state.items()}

    @classmethod
    def pop_from(cls, state_dict: dict[str, Tensor], prefix: str) -> "Certificate | None":
        prefix += _PREFIX
        keys = [key for key in state_dict if key.startswith(prefix)]
        state = {key.removeprefix(prefix): state_dict.pop(key).cpu() for key in keys}
        if not state:
            return None
        if (version := int(state["format_version"])) != FORMAT_VERSION:
            raise ValueError(
                f"The checkpoint's calibration has format {version}, but this release reads "
                f"{FORMAT_VERSION}. Upgrade wlu_mmdet."
            )
        valid_for = json.loads(bytes(state["valid_for"].tolist()))
        return cls(Calibration(state["coefficients"], state["errors"]), **valid_for)


def settings_of(test_cfg: Mapping[str, Any], cfg: Config | None) -> dict[str, Any]:
    """All but the weights that decides which boxes come out, as plain JSON data."""
    settings = {f"test_cfg.{key}": value for key, value in test_cfg.items() if key != "intervals"}
    if cfg is not None:
        settings["resizing"] = resizing_steps(cfg)
    return json.loads(json.dumps(settings, default=repr), object_hook=_without_scope)


def _without_scope(settings: dict) -> dict:
    return {key: value for key, value in settings.items() if key != "_scope_"}


def checksum_of(tensors: Mapping[str, Tensor]) -> int:
    checksum = 0
    for name in sorted(tensors):
        if tensors[name].is_floating_point():
            checksum = zlib.crc32(
                tensors[name].detach().cpu().float().flatten().numpy().tobytes(), checksum
            )
    return checksum
