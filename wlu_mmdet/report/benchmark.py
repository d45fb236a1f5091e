"""A benchmark's results as Markdown."""

from collections.abc import Mapping
from typing import Any

from .tables import Table, number


def markdown(results: Mapping[str, Any]) -> str:
    header = ["Work", "Against", "ms", "Its ms", "Ratio", "Peak MB", "Its MB"]
    height, width = results["input_shape"]
    tables = [
        Table(
            f"Medians on {results['hardware']}",
            header,
            list(map(_cells, results["comparisons"])),
            f"The given model has {results['classes']} classes and ran at {width} x {height} px.",
        ),
        Table("Our growth at ten times the size", header, list(map(_cells, results["growth"]))),
    ]
    return "\n".join(table.markdown() for table in tables if table.rows)


def _cells(row: Mapping[str, Any]) -> list[str]:
    formats = dict(
        ms=".2f", reference_ms=".2f", ratio=".3f", peak_mb=".1f", reference_peak_mb=".1f"
    )
    return [row["work"], row["against"], *(number(row[key], spec) for key, spec in formats.items())]
