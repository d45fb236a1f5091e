"""What a calibrator is valid for: the weights, and every setting that can move a box."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

from mmengine.config import Config
from torch import Tensor, nn

from ..core.calibration.calibrator import Calibrator
from ..datasets.pipelines import loading_options, resizing_steps

_PREFIX = "calibration."

# Settings that cannot move a box. A detector hands its `test_cfg` down, and it is compared once.
_HARMLESS = {
    *("train_cfg", "init_cfg", "pretrained", "batch_augments", "frozen_stages", "norm_eval"),
    *("requires_grad", "with_cp", "use_syncbn", "non_blocking", "weigh_by_size"),
    *("scale_gradient", "one_hot_smoother", "_scope_", "test_cfg", "intervals"),
}


def settings_of(
    model: Mapping[str, Any], test_cfg: Mapping[str, Any], cfg: Config | None
) -> dict[str, dict[str, Any]]:
    """Return the settings of the model, its ``test_cfg`` and the pipeline, as JSON data.

    Every setting counts unless it is known to be harmless, so a new one is safe by default.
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
    """Return settings as JSON data, without the harmless ones."""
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


def changed_settings(then: Mapping[str, dict], now: Mapping[str, dict]) -> list[str]:
    """Return the names of the settings that differ. A part that one side lacks is skipped."""
    return sorted(
        name
        for part in then.keys() & now.keys()
        for name in then[part].keys() | now[part].keys()
        if then[part].get(name) != now[part].get(name)
    )


def checksum_of(tensors: Mapping[str, Tensor]) -> int:
    """Return the CRC-32 of the floating-point values in a state dict."""
    checksum = 0
    for name in sorted(tensors):
        if tensors[name].is_floating_point():
            checksum = zlib.crc32(
                tensors[name].detach().cpu().float().flatten().numpy().tobytes(), checksum
            )
    return checksum


def weights_version(model: nn.Module) -> list[tuple[int, int]]:
    """Return a value that changes whenever a weight is replaced or written in place.

    This takes a thousandth of the time of a checksum, so every prediction can afford it.
    """
    modules, tensors = [model], []
    for module in modules:  # several times as fast as `model.parameters()`
        modules += [child for child in module._modules.values() if child is not None]
        tensors += [*module._parameters.values(), *module._buffers.values()]
    present = (tensor for tensor in tensors if tensor is not None)
    return [(id(each), 0 if each.is_inference() else each._version) for each in present]


def embed_calibrator(calibrator: Calibrator) -> dict[str, Tensor]:
    """Return the entries that a checkpoint's state dict gets for a calibrator."""
    return {_PREFIX + name: value for name, value in calibrator.state_dict().items()}


def pop_calibrator(state_dict: dict[str, Tensor], prefix: str = "") -> Calibrator | None:
    """Remove an embedded calibrator from a state dict, and return it."""
    keys = [key for key in state_dict if key.startswith(prefix + _PREFIX)]
    state = {key.removeprefix(prefix + _PREFIX): state_dict.pop(key).cpu() for key in keys}
    if not state:
        return None
    calibrator = Calibrator.from_state_dict(state)
    if state["format_version"] == 1:  # which recorded only these settings, in one flat dict
        flat = plain(calibrator.settings["settings"])
        pipeline = {"pipeline": dict(resizing=flat.pop("resizing"))} if "resizing" in flat else {}
        calibrator.settings["settings"] = dict(test_cfg=flat, **pipeline)
        # Its checksum covered a flag that the variance branch no longer has.
        weights = {name: value for name, value in state_dict.items() if name.startswith(prefix)}
        if calibrator.settings["checksum"] == checksum_of(weights):
            weights.pop(f"{prefix}variance_branch.status", None)
            calibrator.settings["checksum"] = checksum_of(weights)
    return calibrator
