"""A titled table of text, for the terminal, Markdown and HTML."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tabulate import tabulate


@dataclass
class Table:
    """A table of formatted cells, with a title and an optional note below it."""

    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    marked: Sequence[int] = ()  # indices of the rows to highlight in HTML

    def markdown(self) -> str:
        """Return the title, the table and the note as Markdown."""
        header, *rows = [list(map(_escape, row)) for row in [self.header, *self.rows]]
        body = tabulate(rows, header, "github", disable_numparse=True)
        return "\n\n".join(filter(None, [f"## {self.title}", body, self.note])) + "\n"


def _escape(cell: str) -> str:
    r"""Put a cell on one line, and escape what Markdown would read as a border or as HTML.

    >>> print(_escape("a|b\n<i>"))
    a\|b \<i>
    """
    return re.sub(r"([\\|<])", r"\\\1", " ".join(cell.splitlines()))


def number(value: float | None, spec: str = ".1f") -> str:
    """Return the formatted value, or "n/a" for None and NaN."""
    return "n/a" if value is None or value != value else format(value, spec)


def interval(estimate: Mapping[str, float], spec: str = "+.1f") -> str:
    """Return an estimate's ``value`` as text, followed by its ``low`` and ``high``, if it has them.

    >>> interval(dict(value=1.24, low=-0.1, high=2.5))
    '+1.2 (-0.1, +2.5)'
    """
    value, low, high = (number(estimate[key], spec) for key in ("value", "low", "high"))
    return value if low == "n/a" else f"{value} ({low}, {high})"
