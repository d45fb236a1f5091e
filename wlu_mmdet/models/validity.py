"""What a calibration is valid for: its weights, and every setting that can move a box."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

from mmengine.config import Config
from torch import Tensor

from ..datasets.pipelines import loading_options, resizing_steps

# Settings that cannot move a box. A detector hands its `test_cfg` down, and it is compared once.
_HARMLESS = {
    *("train_cfg", "init_cfg", "pretrained", "batch_augments", "frozen_stages", "norm_eval"),
    *("requires_grad", "with_cp", "use_syncbn", "non_blocking", "weigh_by_size"),
    *("scale_gradient", "one_hot_smoother", "_scope_", "test_cfg", "intervals"),
}


def settings_of(
    model: Mapping[str, Any], test_cfg: Mapping[str, Any], cfg: Config | None
) -> dict[str, dict[str, Any]]:
    """All but the weights that can decide which boxes come out, as parts of plain JSON data.

    Every setting counts unless it is known not to, so a new one is safe by default.
    """
    network = {key: value for key, value in model.items() if key != "type"}
    parts = dict(model=_by_name(network), test_cfg=_by_name(dict(own=test_cfg), "test_cfg"))
    if cfg is not None:
        parts["pipeline"] = plain(dict(resizing=resizing_steps(cfg), **loading_options(cfg)))
    return parts


def _by_name(settings: Mapping[str, Any], alias: str = "") -> dict[str, Any]:
    """Flatten one level, so that a message can name what changed."""
    return {
        ".".join(filter(None, [alias or part, key])): value
        for part, values in plain(settings).items()
        for key, value in (values if isinstance(values, dict) else {"": values}).items()
    }


def plain(settings: Any) -> Any:
    return json.loads(json.dumps(settings, default=_name), object_hook=_shaping_boxes)


def _shaping_boxes(settings: dict) -> dict:
    kept: dict[str, Any] = {
        # Of a loss, only this tells a head how to read its own outputs.
        key: value.get("use_sigmoid") if key.startswith("loss") and type(value) is dict else value
        for key, value in settings.items()
        if key not in _HARMLESS
    }
    if isinstance(kept.get("type"), str):
        kept["type"] = kept["type"].rpartition(".")[2]  # with or without its scope
    return {key: value for key, value in kept.items() if value is not None}


def _name(value: Any) -> str:
    return getattr(value, "__name__", None) or repr(value)  # new-style configs hold classes


def changes(then: Mapping[str, dict], now: Mapping[str, dict]) -> list[str]:
    """Name the settings that differ. A part that one side lacks is passed over."""
    return sorted(
        name
        for part in then.keys() & now.keys()
        for name in then[part].keys() | now[part].keys()
        if then[part].get(name) != now[part].get(name)
    )


def checksum_of(tensors: Mapping[str, Tensor]) -> int:
    checksum = 0
    for name in sorted(tensors):
        if tensors[name].is_floating_point():
            checksum = zlib.crc32(
                tensors[name].detach().cpu().float().flatten().numpy().tobytes(), checksum
            )
    return checksum
