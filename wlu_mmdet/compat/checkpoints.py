"""Load MMEngine's checkpoints without running code from them.

On torch >= 2.6 MMEngine cannot open its own checkpoints, because they hold NumPy arrays and
``HistoryBuffer`` objects. On older torch, and from a URL on any torch, it opens them by
unpickling whatever they contain. Both are mended by one allow-list.
"""

import codecs
import collections
import os
import pickle
import re
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import numpy as np
import torch
from mmengine.dist import barrier, get_local_rank
from mmengine.logging import HistoryBuffer
from mmengine.runner import CheckpointLoader

_HAS_SAFE_GLOBALS = torch.__version__ >= "2.6"  # the first that takes (object, name) pairs
# torch raises a plain RuntimeError for most of these, as it does for a damaged archive.
_DEVICE_TROUBLE = re.compile(r"memory|device|driver|\b(cuda|cudnn|hip|mps)\b", re.IGNORECASE)


def _history_statistic(owner: object, name: str) -> Callable:
    """Stand in for ``getattr``, which checkpoints call for these four methods alone."""
    if owner is not HistoryBuffer or name not in ("min", "max", "mean", "current"):
        raise pickle.UnpicklingError(f"Refused to load getattr({owner!r}, {name!r}).")
    return getattr(HistoryBuffer, name)


_ALLOWED: dict[str, Any] = {
    "builtins.getattr": _history_statistic,
    "mmengine.logging.history_buffer.HistoryBuffer": HistoryBuffer,
    "numpy.dtype": np.dtype,
    "numpy.ndarray": np.ndarray,
    # NumPy 2 renamed `core`. Both names are listed so that checkpoints move between stacks.
    **{
        f"numpy.{core}.multiarray.{rebuild.__name__}": rebuild
        for core in ("core", "_core")
        for rebuild in (np.empty(0).__reduce__()[0], np.float64().__reduce__()[0])  # type: ignore
        if callable(rebuild)
    },
}


class _AllowListUnpickler(pickle.Unpickler):
    """``weights_only`` for torch < 2.6, where that option cannot take our allow-list."""

    def find_class(self, module: str, name: str) -> Any:
        from torch._weights_only_unpickler import _get_allowed_globals

        allowed = {
            **_get_allowed_globals(),
            **_ALLOWED,
            "_codecs.encode": codecs.encode,
            "builtins.set": set,
            "collections.Counter": collections.Counter,
        }
        path = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if path not in allowed:
            raise pickle.UnpicklingError(f"Refused to load {path}, which could run code.")
        return allowed[path]


_ALLOW_LIST_PICKLE = types.SimpleNamespace(
    __name__="pickle",
    Unpickler=_AllowListUnpickler,
    load=lambda file, **options: _AllowListUnpickler(file, **options).load(),
)


def load_file(filename: str | Path, map_location: Any = "cpu") -> Any:
    """Read a checkpoint that holds nothing but tensors, arrays and plain data."""
    path = Path(filename).expanduser()
    native = _HAS_SAFE_GLOBALS or os.getenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD") == "1"
    try:
        checkpoint = torch.load(path, map_location, None if native else _ALLOW_LIST_PICKLE)
    except IsADirectoryError:
        raise IsADirectoryError(f"{path} is a folder. Name the .pth file in it.") from None
    except OSError:
        raise
    except Exception as error:  # what a damaged pickle raises depends on its bytes
        if isinstance(error, MemoryError) or (
            isinstance(error, RuntimeError) and _DEVICE_TROUBLE.search(str(error))
        ):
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
    """Find the class names where MMDetection 3 or 2 put them."""
    meta = checkpoint.get("meta", {})
    return meta.get("dataset_meta", {}).get("classes") or meta.get("CLASSES")


def load_url(url: str, map_location: Any = "cpu") -> Any:
    """Download a checkpoint into torch's cache, once per machine, and read it as a file."""
    path = Path(torch.hub.get_dir(), "checkpoints", Path(urlparse(url).path).name)
    if get_local_rank() == 0 and not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(url, str(path))
    barrier()
    return load_file(path, map_location)


def register_safe_loaders() -> None:
    """Make MMEngine read files and URLs with the loaders above."""
    if _HAS_SAFE_GLOBALS:
        dtypes = {type(np.dtype(code)) for code in "?bhilqBHILQefdU"}
        torch.serialization.add_safe_globals(
            [*dtypes, *((value, name) for name, value in _ALLOWED.items())]
        )
    CheckpointLoader.register_scheme("", load_file, force=True)
    CheckpointLoader.register_scheme(["http://", "https://"], load_url, force=True)
