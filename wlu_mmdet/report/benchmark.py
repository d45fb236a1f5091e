"""Format the results of ``wlu benchmark`` as Markdown."""

from collections.abc import Mapping
from typing import Any

from .tables import Table, number


def markdown(results: Mapping[str, Any]) -> str:
    """Return the tables of a benchmark as Markdown."""
    header = ["Work", "Against", "ms", "Reference ms", "Ratio", "Peak MB", "Reference MB"]
    height, width = results["input_shape"]
    tables = [
        Table(
            f"Medians on {results['hardware']}",
            header,
            list(map(_cells, results["comparisons"])),
            f"The model has {results['classes']} classes and ran at {width} x {height} px.",
        ),
        Table("Cost at ten times the problem size", header, list(map(_cells, results["growth"]))),
    ]
    return "\n".join(table.markdown() for table in tables if table.rows)


def _cells(row: Mapping[str, Any]) -> list[str]:
    formats = dict(
        ms=".2f", reference_ms=".2f", ratio=".3f", peak_mb=".1f", reference_peak_mb=".1f"
    )
    return [row["work"], row["against"], *(number(row[key], spec) for key, spec in formats.items())]
