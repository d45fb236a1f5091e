"""Format the quality of intervals as a table."""

from collections.abc import Mapping
from typing import Any

from .tables import Table, number

METHODS = dict(
    ours="Ours",
    constant="Constant width",
    proportional="Proportional to size",
    clipped="Proportional, clipped to the image",
)


def coverage_table(quality: Mapping[str, Any]) -> Table:
    """Return the result of ``interval_quality`` as a table, with one row for each method."""
    groups = [name for name, count in quality["boxes"].items() if count]
    rows = [
        [
            METHODS[name],
            *(number(100 * method["coverage"][group]) for group in groups),
            number(method["width"]),
            number(method["interval_score"], ".3f"),
        ]
        for name, method in quality["methods"].items()
    ]
    others = ""
    if "sizes" in quality:
        others = (
            f" Intervals for width and height cover {quality['sizes']['coverage']:.1%}. "
            "The calibration error of the probabilities is "
            f"{100 * quality['probabilities']['error']:.1f} points."
        )
    return Table(
        f"Coverage of {quality['level'] * 100:g}% intervals",
        [
            "Intervals",
            *(g.replace("_", " ").capitalize() for g in groups),
            "Width, px",
            "Interval score",
        ],
        [*rows, ["Matched boxes", *(f"{quality['boxes'][group]:,}" for group in groups), "", ""]],
        f"Percent of {'boxes whose four edges' if quality['joint'] else 'edges that'} lie inside, "
        "for the true positives. Scores are split at 0.3 and 0.7. The interval score "
        f"is relative to the object's size, and lower is better.{others}",
    )
