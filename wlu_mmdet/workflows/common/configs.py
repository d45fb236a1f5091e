"""Read, copy and write configs."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.hub import get_config
from mmengine.registry import init_default_scope

from ...compat.config_text import config_text as config_text
from ...compat.config_text import python_literal as python_literal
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
