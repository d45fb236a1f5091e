"""Load MMEngine's checkpoints without running code from them.

On torch >= 2.6 MMEngine cannot open its own checkpoints, because they hold NumPy arrays and
``HistoryBuffer`` objects. On older torch, and from a URL on any torch, it unpickles whatever they
contain. One allow-list fixes both problems. It applies only during our loads, and the user's safe
globals take precedence over it.
"""

import argparse
import codecs
import collections
import contextlib
import functools
import io
import os
import pickle
import re
import struct
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import mmengine
import numpy as np
import torch
from filelock import FileLock
from mmengine import fileio
from mmengine.config import Config, ConfigDict
from mmengine.logging import HistoryBuffer
from mmengine.runner import CheckpointLoader
from mmengine.runner import checkpoint as stock
from torch import _weights_only_unpickler as weights_only

from ..models.validity import embed_calibrator, pop_calibrator, settings_of
from .configs.text import parse_config

_HAS_SAFE_GLOBALS = torch.__version__ >= "2.6"  # the first that takes (object, name) pairs
# torch raises a plain RuntimeError both for a device error and for a damaged archive.
_DEVICE_ERROR = re.compile(r"memory|device|driver|\b(cuda|cudnn|hip|mps)\b", re.IGNORECASE)
# The exceptions that a damaged archive or pickle can raise.
_DAMAGE = (pickle.UnpicklingError, struct.error, EOFError, LookupError, RuntimeError, ValueError)


def _history_statistic(owner: object, name: str) -> Callable:
    """A restricted ``getattr``: checkpoints need it only for four methods of ``HistoryBuffer``."""
    if owner is not HistoryBuffer or name not in ("min", "max", "mean", "current"):
        raise pickle.UnpicklingError(f"Refused to load getattr({owner!r}, {name!r}).")
    return getattr(HistoryBuffer, name)


_PLAIN_TYPES = (
    *(bool, dict, float, int, list, set, str, tuple, argparse.Namespace, collections.Counter),
    *(ConfigDict, HistoryBuffer, np.dtype, np.ndarray),
    *(type(np.dtype(code)) for code in "?bhilqBHILQefdU"),
)
_ALLOWED: dict[str, Any] = {
    **{f"{kind.__module__}.{kind.__qualname__}": kind for kind in _PLAIN_TYPES},
    "_codecs.encode": codecs.encode,
    "builtins.getattr": _history_statistic,
    # torch's unpickler cannot fill a defaultdict, so it gets a plain dict.
    "collections.defaultdict": (lambda *_: {}) if _HAS_SAFE_GLOBALS else collections.defaultdict,
    # NumPy 2 renamed `core`. Both names are listed so that checkpoints move between stacks.
    **{
        f"numpy.{core}.multiarray.{rebuild.__name__}": rebuild
        for core in ("core", "_core")
        for rebuild in (np.empty(0).__reduce__()[0], np.float64().__reduce__()[0])  # type: ignore
        if callable(rebuild)
    },
}


def _users_globals() -> dict[str, Any]:
    return getattr(weights_only, "_get_user_allowed_globals", dict)()


class _AllowListUnpickler(pickle.Unpickler):
    """``weights_only`` for torch < 2.6, where that option cannot take our allow-list."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {**weights_only._get_allowed_globals(), **_ALLOWED, **_users_globals()}
        path = f"{'builtins' if module == '__builtin__' else module}.{name}"
        path = path.replace("builtins.long", "builtins.int").replace(".unicode", ".str")
        if path not in allowed:
            raise pickle.UnpicklingError(f"Refused to load {path}, which could run code.")
        return allowed[path]


_ALLOW_LIST_PICKLE = types.SimpleNamespace(
    __name__="pickle",
    Unpickler=_AllowListUnpickler,
    load=lambda file, **options: _AllowListUnpickler(file, **options).load(),
)


@contextlib.contextmanager
def _restricted() -> Iterator[dict[str, Any]]:
    """Yield the ``torch.load`` options that restrict unpickling to the allow-list."""
    if os.getenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD") == "1":
        yield dict(weights_only=False)
    elif _HAS_SAFE_GLOBALS:
        user_globals = _users_globals()
        added: list = [
            (value, name) for name, value in _ALLOWED.items() if name not in user_globals
        ]
        with torch.serialization.safe_globals(added):
            yield dict(weights_only=True)
    else:
        yield dict(pickle_module=_ALLOW_LIST_PICKLE)


def load_file(filename: str | Path, map_location: Any = "cpu") -> Any:
    """Return the checkpoint in a file, which may hold only tensors, arrays and plain data."""
    remote = "://" in str(filename)
    path = filename if remote else Path(filename).expanduser()
    file = io.BytesIO(fileio.get(path)) if remote else path
    try:
        with _restricted() as options:
            checkpoint = torch.load(file, map_location, **options)
    except IsADirectoryError:
        raise IsADirectoryError(f"{path} is a folder. Name the .pth file in it.") from None
    except _DAMAGE as error:
        if isinstance(error, RuntimeError) and _DEVICE_ERROR.search(str(error)):
            raise
        raise pickle.UnpicklingError(
            f"{path} is not a checkpoint, is damaged, or holds objects that could run code. If it "
            "is a whole checkpoint that you trust, set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1."
        ) from error
    if isinstance(checkpoint, dict) and isinstance(checkpoint.get("meta"), dict):
        # `Runner.resume` would execute this text. Only MMDetection 2 wrote it.
        checkpoint["meta"].pop("config", None)
    return checkpoint


def stored_classes(checkpoint: Mapping[str, Any]) -> Sequence[str] | None:
    """Return the class names in an MMDetection 3 or 2 checkpoint, or None if it has none."""
    meta = checkpoint.get("meta", {})
    dataset = meta.get("dataset_meta") or {}
    return dataset.get("classes") or dataset.get("CLASSES") or meta.get("CLASSES")


def load_url(url: str, map_location: Any = "cpu") -> Any:
    """Return the checkpoint at a URL. It is downloaded into torch's cache once per machine."""
    path = Path(torch.hub.get_dir(), "checkpoints", Path(urlparse(url).path).name)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):  # the other processes that share this cache wait here
            if not path.exists():
                torch.hub.download_url_to_file(url, str(path))
    return load_file(path, map_location)


def load_named(name: str, map_location: Any = "cpu") -> Any:
    """Return a checkpoint such as ``torchvision://resnet50``, without MMEngine's unsafe loaders."""
    scheme, key = name.split("://", 1)
    if scheme == "mmcls":
        sources = stock.get_mmcls_models()
    elif scheme in ("torchvision", "modelzoo"):
        # MMEngine imports torchvision first, though only names like `resnet50.default` need it.
        sources = fileio.load(Path(mmengine.__file__).parent / "hub" / "torchvision_0.12.json")
        sources = sources if key in sources else stock.get_torchvision_models()
    else:
        sources, key = stock.get_external_models(), stock.get_deprecated_model_names().get(key, key)
    if key not in sources:
        raise FileNotFoundError(f"MMEngine knows no checkpoint named {name}.")
    if "://" in sources[key]:
        checkpoint = load_url(sources[key], map_location)
    else:
        checkpoint = load_file(Path(stock._get_mmengine_home(), sources[key]), map_location)
    return stock._process_mmcls_checkpoint(checkpoint) if scheme == "mmcls" else checkpoint


def migrate(checkpoint: Any) -> Any:
    """Return the checkpoint, after upgrading a format 1 calibration in place.

    Format 1 did not record the model's settings, so they are read from the checkpoint's config.
    """
    state = checkpoint.get("state_dict") if isinstance(checkpoint, dict) else None
    if not isinstance(state, dict) or int(state.get("calibration.format_version", 0)) != 1:
        return checkpoint
    calibrator = pop_calibrator(state)
    assert calibrator
    with contextlib.suppress(KeyError, ValueError):  # the config is missing or unreadable
        names = ("model", "test_dataloader", "val_dataloader")
        cfg = Config(parse_config(checkpoint["meta"]["cfg"], names))
        calibrator.settings["settings"] |= settings_of(cfg["model"], cfg["model"]["test_cfg"], cfg)
    state.update(embed_calibrator(calibrator))
    return checkpoint


def register_safe_loaders() -> None:
    """Make MMEngine read every checkpoint with the loaders above, and migrate it."""
    names = ["open-mmlab://", "openmmlab://", "mmcls://", "torchvision://", "modelzoo://"]
    schemes = {
        load_file: ["", r"(\S+\:)?s3://", r"(\S+\:)?petrel://"],
        load_url: ["http://", "https://"],
        load_named: names,
    }
    for load, prefixes in schemes.items():

        @functools.wraps(load)
        def migrating(name: str, map_location: Any = "cpu", load: Any = load) -> Any:
            return migrate(load(name, map_location))

        CheckpointLoader.register_scheme(prefixes, migrating, force=True)
