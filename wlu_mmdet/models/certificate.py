"""A calibration together with what it is valid for, and its form in a checkpoint."""

import contextlib
import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from mmengine.config import Config
from torch import Tensor

from ..compat.config_text import parse_config
from ..data.pipelines import loading_options, resizing_steps
from ..postprocess.intervals import Calibration

FORMAT_VERSION = 2
_PREFIX = "calibration."
# Settings that cannot move a box. A detector hands its `test_cfg` down, and it is compared once.
_HARMLESS = {
    *("train_cfg", "init_cfg", "pretrained", "batch_augments", "frozen_stages", "norm_eval"),
    *("requires_grad", "with_cp", "use_syncbn", "non_blocking", "weigh_by_size"),
    *("scale_gradient", "one_hot_smoother", "_scope_", "test_cfg", "intervals"),
}


@dataclass
class Certificate:
    """A calibration, with the checksum of the weights and the settings that it was fitted with."""

    calibration: Calibration
    checksum: int
    settings: dict[str, Any]

    def changes(self, settings: Mapping[str, Any]) -> list[str]:
        """Name the settings that differ from ours. A part that one side lacks is passed over."""
        return sorted(
            name
            for part in self.settings.keys() & settings.keys()
            for name in self.settings[part].keys() | settings[part].keys()
            if self.settings[part].get(name) != settings[part].get(name)
        )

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
        if (version := int(state["format_version"])) > FORMAT_VERSION:
            raise ValueError(
                f"The checkpoint's calibration has format {version}, but this release reads "
                f"up to {FORMAT_VERSION}. Upgrade wlu_mmdet."
            )
        valid_for = json.loads(bytes(state["valid_for"].tolist()))
        if version == 1:
            flat = _plain(valid_for["settings"])
            pipeline = (
                {"pipeline": dict(resizing=flat.pop("resizing"))} if "resizing" in flat else {}
            )
            valid_for["settings"] = dict(test_cfg=flat, **pipeline)
        return cls(Calibration(state["coefficients"], state["errors"]), **valid_for)


def migrate(checkpoint: Any) -> Any:
    """Bring a loaded checkpoint's calibration up to ``FORMAT_VERSION``, in place.

    Version 1 did not record the model's settings, but has them in the config beside it.
    """
    state = checkpoint.get("state_dict") if isinstance(checkpoint, dict) else None
    if not isinstance(state, dict) or int(state.get(f"{_PREFIX}format_version", 0)) != 1:
        return checkpoint
    certificate = Certificate.pop_from(state, "")
    assert certificate
    with contextlib.suppress(KeyError, ValueError):  # someone took the config out
        names = ("model", "test_dataloader", "val_dataloader")
        cfg = Config(parse_config(checkpoint["meta"]["cfg"], names))
        certificate.settings |= settings_of(cfg["model"], cfg["model"]["test_cfg"], cfg)
    state.update(certificate.to_state())
    return checkpoint


def settings_of(
    model: Mapping[str, Any], test_cfg: Mapping[str, Any], cfg: Config | None
) -> dict[str, dict[str, Any]]:
    """All but the weights that can decide which boxes come out, as parts of plain JSON data.

    Every setting counts unless it is known not to, so a new one is safe by default.
    """
    network = {key: value for key, value in model.items() if key != "type"}
    parts = dict(model=_by_name(network), test_cfg=_by_name(dict(own=test_cfg), "test_cfg"))
    if cfg is not None:
        parts["pipeline"] = _plain(dict(resizing=resizing_steps(cfg), **loading_options(cfg)))
    return parts


def _by_name(settings: Mapping[str, Any], alias: str = "") -> dict[str, Any]:
    """Flatten one level, so that a message can name what changed."""
    return {
        ".".join(filter(None, [alias or part, key])): value
        for part, values in _plain(settings).items()
        for key, value in (values if isinstance(values, dict) else {"": values}).items()
    }


def _plain(settings: Any) -> Any:
    return json.loads(json.dumps(settings, default=repr), object_hook=_shaping_boxes)


def _shaping_boxes(settings: dict) -> dict:
    kept = {
        # Of a loss, only this tells a head how to read its own outputs.
        key: value.get("use_sigmoid") if key.startswith("loss") and type(value) is dict else value
        for key, value in settings.items()
        if key not in _HARMLESS
    }
    if isinstance(kept.get("type"), str):
        kept["type"] = kept["type"].rpartition(".")[2]  # with or without its scope
    return {key: value for key, value in kept.items() if value is not None}


def checksum_of(tensors: Mapping[str, Tensor]) -> int:
    checksum = 0
    for name in sorted(tensors):
        if tensors[name].is_floating_point():
            checksum = zlib.crc32(
                tensors[name].detach().cpu().float().flatten().numpy().tobytes(), checksum
            )
    return checksum
