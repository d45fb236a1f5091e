"""A titled table of text, for the terminal, Markdown and HTML."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tabulate import tabulate


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    marked: Sequence[int] = ()  # the rows to stand out on a page

    def markdown(self) -> str:
        header, *rows = [list(map(_as_text, row)) for row in [self.header, *self.rows]]
        body = tabulate(rows, header, "github", disable_numparse=True)
        return "\n\n".join(filter(None, [f"## {self.title}", body, self.note])) + "\n"


def _as_text(cell: str) -> str:
    r"""Keep a cell from ending early, or from becoming HTML.

    >>> print(_as_text("a|b\n<i>"))
    a\|b \<i>
    """
    return re.sub(r"([\\|<])", r"\\\1", " ".join(cell.splitlines()))


def number(value: float | None, spec: str = ".1f") -> str:
    return "n/a" if value is None or value != value else format(value, spec)


def interval(gain: Mapping[str, float], spec: str = "+.1f") -> str:
    """Format a ``value`` with its ``low`` and ``high``.

    >>> interval(dict(value=1.24, low=-0.1, high=2.5))
    '+1.2 (-0.1, +2.5)'
    """
    return "{} ({}, {})".format(*(number(gain[key], spec) for key in ("value", "low", "high")))
