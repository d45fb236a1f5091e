"""Write a config as text, and parse such text as data without expanding or running anything."""

import ast
import copy
import re
from collections.abc import Container
from typing import Any

from mmengine.config import Config


def _escaped(source: str) -> str:
    # MMEngine substitutes `{{ ... }}` anywhere in a file, before Python parses it. In the source
    # of plain data, `{{` occurs only inside strings, where it can be escaped.
    return source.replace("{{", r"\x7b\x7b")


class LiteralConfig(Config):
    """A config whose strings are unchanged when it is dumped and loaded again."""

    @classmethod
    def of(cls, cfg: Config) -> Config:
        """Return a shallow copy of ``cfg`` as a ``LiteralConfig``."""
        cfg = copy.copy(cfg)
        object.__setattr__(cfg, "__class__", cls)
        return cfg

    @property
    def pretty_text(self) -> str:
        return _escaped(super().pretty_text)


def config_text(cfg: Config) -> str:
    """Return the config as the source of a self-contained Python file."""
    return LiteralConfig(cfg.to_dict()).pretty_text + "\n"


def python_literal(value: Any) -> str:
    """Return plain data as Python source for a config file."""
    if isinstance(value, dict):
        return f"dict({', '.join(f'{key}={python_literal(item)}' for key, item in value.items())})"
    return _escaped(repr(value))


def parse_config(text: str, names: Container[str]) -> dict[str, Any]:
    """Return the variables ``names`` of a dumped config. Raise ``ValueError`` unless plain data."""
    try:
        lines = [line for line in ast.parse(text).body if isinstance(line, ast.Assign)]
        values = {ast.unparse(line.targets[0]): line.value for line in lines}
        return {name: _data(value) for name, value in values.items() if name in names}
    except (SyntaxError, TypeError, RecursionError) as error:
        raise ValueError(str(error)) from None


def _data(node: ast.expr | None) -> Any:
    """Like ``ast.literal_eval``, but with the ``dict(...)`` and ``inf`` that MMEngine writes."""
    match node:
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords):
            return {keyword.arg: _data(keyword.value) for keyword in keywords}
        case ast.Call(func=ast.Name(id="dict"), args=[items], keywords=[]):
            return dict(_data(items))
        case ast.Dict(keys=keys, values=values):
            pairs = dict(zip(map(_data, keys), map(_data, values), strict=True))
            if re.search(r"['\\\r\n]", "".join(map(str, pairs))):  # MMEngine escapes no key
                raise ValueError("a key holds a quote")
            return pairs
        case ast.Call(func=ast.Name(id="range")):
            return None  # only a dataset's `indices`
        case ast.List(elts=elements):
            return [_data(element) for element in elements]
        case ast.Tuple(elts=elements):
            return tuple(_data(element) for element in elements)
        case ast.Name(id="inf"):
            return float("inf")
    return ast.literal_eval(node)  # type: ignore[arg-type]
