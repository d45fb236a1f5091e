"""Read, copy and write configs."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.hub import get_config
from mmengine.registry import init_default_scope

from ...paths import config


def load_config(path: str | Path, options: Mapping[str, Any] | None = None) -> Config:
    """Read a config and apply ``--cfg-options``.

    ``path`` may also be ``mmdet::...`` or, as in mim, the name of a shipped config.
    """
    if not Path(path).exists() and Path(path).parent.parts[:1] in ((), ("configs",)):
        with contextlib.suppress(FileNotFoundError):
            path = config(Path(path).name)
    try:
        cfg = get_config(str(path)) if str(path).startswith("mmdet::") else Config.fromfile(path)
    except (SyntaxError, NameError, TypeError) as error:
        raise ValueError(f"{path} is not a valid config: {error}") from error
    cfg.merge_from_dict(dict(options or {}))
    init_default_scope(cfg.get("default_scope") or "mmdet")
    return cfg


def copy_config(cfg: Config) -> Config:
    """Copy deeply, into a config that skips the slow formatting each time that it is logged."""
    return Config(cfg.to_dict(), format_python_code=False)


def config_text(cfg: Config) -> str:
    """Return the config as a Python file that needs no other."""
    return Config(_literal(cfg.to_dict())).pretty_text + "\n"


class _Text(str):
    def __repr__(self) -> str:
        # MMEngine fills in `{{ ... }}` wherever it stands in a file, before Python reads it.
        return super().__repr__().replace("{{", r"\x7b\x7b")


def python_literal(value: Any) -> str:
    """Write plain data as source for a config file."""
    if isinstance(value, dict):
        return f"dict({', '.join(f'{key}={python_literal(item)}' for key, item in value.items())})"
    return repr(_literal(value))


def _literal(value: Any) -> Any:
    """Return ``value`` with strings whose ``repr`` stays text in a config file."""
    if isinstance(value, dict):
        return {_literal(key): _literal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_literal, value))
    return _Text(value) if isinstance(value, str) else value
