"""Arrange the results of ``wlu evaluate`` for the template ``evaluation.html``."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from .page import render
from .tables import Table, interval, number
from .verdict import advice, findings, group_name

_MAX_SHOWN = 12  # classes in a chart; the tables have all


def html_page(results: Mapping[str, Any], crops: Sequence[tuple[dict, Image.Image]]) -> str:
    """Return the report as HTML. ``crops`` pairs rows of ``suspects.csv`` with their pictures."""
    by_size = sorted(results["classes"], key=lambda row: -row["objects"])
    by_size = [dict(row, points=_points(row["curves"])) for row in by_size]
    common = [row["name"] for row in by_size[:_MAX_SHOWN]]

    def charted(rows: Sequence[Mapping[str, Any]]) -> list[dict]:
        """Return the user's groups, and those with an interval; of classes, only some."""
        shown = (r for r in rows if r["kind"] != "class" or r["flagged"] or r["name"] in common)
        return [
            dict(row, name=group_name(row))
            for row in shown
            if row["low"] is not None or row["kind"] == "group"
        ]

    gains = (results["against"] or {}).get("classes", [])
    gains = [dict(row["mAP"], name=row["name"]) for row in gains if row["name"] in common]
    return render(
        f"Evaluation on {Path(results['labels']).name}",
        template="evaluation.html",
        results=results,
        findings=findings(results),
        advice=advice(results),
        coverage=charted((results["intervals"] or {}).get("groups", [])),
        biases=charted((results["probabilities"] or {}).get("groups", [])),
        gains=gains and [dict(results["against"]["mAP"], name="all classes"), *gains],
        groups=[dict(row["mAP_interval"], name=row["name"]) for row in results["groups"]],
        recalls=[dict(row["recall"], name=row["name"]) for row in results["groups"]],
        curves=[by_size[:_MAX_SHOWN], by_size[_MAX_SHOWN:]],
        confusion=_confusion_matrix(results["confusion"], common),
        crops=[(_caption(row), picture) for row, picture in crops],
        tables=list(_tables(results)),
    )


def _points(curves: Mapping[str, list]) -> str:
    """Return the curve of precision against recall as SVG points in percent, down to recall 0."""
    pairs = zip(curves["recall"], curves["precision"], strict=True)
    points = [(recall, precision) for recall, precision in pairs if precision is not None]
    points += [(0, precision) for _, precision in points[-1:]]
    return " ".join(f"{100 * x:.1f},{100 * y:.1f}" for x, y in points)


def _confusion_matrix(pairs: Sequence[Mapping[str, Any]], common: list[str]) -> dict[str, Any]:
    """Return the ``names`` and the ``counts``, whose last row and column are for no class."""
    is_rare = any(pair[k] not in (*common, None) for pair in pairs for k in ("truth", "predicted"))
    names = [*common, *["other classes"] * is_rare]
    places: dict = {None: len(names), **{name: place for place, name in enumerate(common)}}
    cells: Counter = Counter()
    for pair in pairs:
        cell = tuple(places.get(pair[key], len(common)) for key in ("truth", "predicted"))
        cells[cell] += pair["count"]
    span = range(len(names) + 1)
    return dict(names=names, counts=[[cells[row, column] for column in span] for row in span])


def _tables(results: Mapping[str, Any]) -> Iterator[Table]:
    overall: dict[str, Any] = dict(results, name="All", AP50=results["AP50"]["value"])
    rows = [
        [
            row["name"],
            f"{row['objects']:,}",
            interval(row["mAP"], ".1f"),
            number(row["AP50"]),
            number(row["best"]["threshold"], ".2f"),
            *(number(row["best"][name], ".0%") for name in ("precision", "recall")),
        ]
        for row in [overall, *results["classes"]]
    ]
    header = ["Class", "Objects", "mAP", "AP50", "Threshold", "Precision", "Recall"]
    yield Table(
        "Accuracy by class", header, rows, "Each threshold has the best F1 on these images."
    )

    def shares(row: Mapping[str, Any]) -> list[str]:
        return [interval(row[name], ".0%") for name in ("recall", "precision")]

    if chosen := results["thresholds"]["classes"]:
        rows = [[row["name"], f"{row['threshold']:.3f}", *shares(row)] for row in chosen]
        title = f"Thresholds for {results['thresholds']['target']}"
        header = ["Class", "Threshold", "Recall", "Precision"]
        yield Table(title, header, rows, "At 0, all boxes are kept.", _flagged(chosen))
    if groups := results["groups"]:
        rows = [
            [row["name"], f"{row['images']:,}", interval(row["mAP_interval"], ".1f"), *shares(row)]
            for row in groups
        ]
        yield Table("Accuracy by group", ["Group", "Images", "mAP", "Recall", "Precision"], rows)
    if results["against"]:
        rows = [[row["name"], interval(row["mAP"])] for row in results["against"]["classes"]]
        yield Table("Difference by class", ["Class", "mAP minus the other model's"], rows)
    for name, title, column, spec in (
        ("intervals", "Coverage of the intervals", "Coverage", ".1%"),
        ("probabilities", "Probabilities", "Share of true positives - probability", "+.1%"),
    ):
        if groups := (results[name] or {}).get("groups"):
            rows = [[group_name(row), interval(row, spec), f"{row['boxes']:,}"] for row in groups]
            note = "Marked rows are off by more than chance explains among so many groups."
            yield Table(title, ["", column, "Boxes"], rows, note, _flagged(groups))


def _flagged(rows: Sequence[Mapping[str, Any]]) -> list[int]:
    return [index for index, row in enumerate(rows) if row["flagged"]]


def _caption(row: Mapping[str, Any]) -> str:
    names = dict.fromkeys(filter(None, (row["class"], row["suggested_class"])))
    fault = row["kind"].replace("_", " ").capitalize()
    return f"{fault}: {' → '.join(names)}\n{Path(row['image']).name}"
