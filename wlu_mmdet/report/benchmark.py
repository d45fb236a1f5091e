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
            [*header, "Target"],
            [[*_cells(row), _verdict(row)] for row in results["comparisons"]],
            f"The given model has {results['classes']} classes and ran at {width} x {height} px. "
            "The targets are for 80 classes at 416 px.",
        ),
        Table("Our growth at ten times the size", header, list(map(_cells, results["growth"]))),
        Table(
            "Other detectors",
            ["Detector", "Parameters, M", "GFLOPs", "ms", "COCO box AP (quoted)"],
            [
                [
                    row["name"],
                    *(number(x) for x in (row["parameters"] / 1e6, row["flops"] / 1e9, row["ms"])),
                    number(row["quoted_box_ap"]),
                ]
                for row in results["detectors"]
            ],
            "Each runs a square image through inference_detector at its config's test size, with "
            "random weights, so Mask R-CNN draws no masks. AP is quoted from MMDetection's model "
            "index, not measured.",
        ),
    ]
    return "\n".join(table.markdown() for table in tables if table.rows)


def _cells(row: Mapping[str, Any]) -> list[str]:
    formats = dict(
        ms=".2f", reference_ms=".2f", ratio=".3f", peak_mb=".1f", reference_peak_mb=".1f"
    )
    return [row["work"], row["against"], *(number(row[key], spec) for key, spec in formats.items())]


def _verdict(row: Mapping[str, Any]) -> str:
    if row["target"] is None:
        return ""
    return f"{row['target']:g}: {'met' if row['ratio'] <= row['target'] else 'missed'}"
