"""Format the results of ``wlu evaluate`` as a short verdict or as an HTML page."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from ..core.boxes import EDGES
from . import plots
from .page import Gallery, render
from .tables import Table, interval, number

_MAX_LISTED_GROUPS = 4  # flagged groups that the verdict names


def verdict(results: Mapping[str, Any]) -> list[str]:
    """Return the lines that summarise an evaluation and say what to do next."""
    best = results["best"]
    lines = [
        f"mAP {interval(results['mAP'], '.1f')} on {results['images']:,} images with "
        f"{results['objects']:,} objects.",
    ]
    if best["recall"]:
        lines.append(
            f"Use a score threshold of {best['threshold']:.2f}: precision {best['precision']:.0%}, "
            f"recall {best['recall']:.0%}."
        )
    else:
        lines.append("The model finds none of the objects. Are these images like its training set?")
    if results["trained_on"]:
        lines.append(
            f"The model trained on {results['trained_on']:,} of these images, so the results are "
            "too optimistic, and fewer wrong labels are found."
        )
    if results["calibrated_on"]:
        lines.append(
            f"The model's calibration set has {results['calibrated_on']:,} of these images. "
            "Its intervals and probabilities were fitted to them, so evaluate on other images."
        )
    failed = False
    for name, judge in (("intervals", _judge_intervals), ("probabilities", _judge_probabilities)):
        if groups := (results[name] or {}).get("groups"):
            lines.append(judge(results[name]))
            failed |= any(row["flagged"] for row in groups)
    if not results["intervals"]:
        lines.append(f"This model has no intervals. To fit them: {results['mend']}")
    elif failed:
        lines.append(f"To calibrate on these images: {results['mend']}")
        if any(row["flagged"] and row["kind"] == "group" for row in results["intervals"]["groups"]):
            lines.append("That corrects the average. To correct one group, calibrate on it alone.")
    return [
        *lines,
        f"suspects.csv ranks {results['suspects']:,} labels to check. Start at the top.",
    ]


def _group_name(row: Mapping[str, Any]) -> str:
    if row["kind"] == "edge" and row["name"] not in EDGES:
        return f"box {row['name']}s"
    return "all boxes" if row["kind"] == "all" else f"{row['kind']} {row['name']}"


def _judge_intervals(intervals: Mapping[str, Any]) -> str:
    groups = intervals["groups"]
    return (
        f"The {intervals['level'] * 100:g}% intervals contain {interval(groups[0], '.1%')} of the "
        f"ground-truth {'boxes' if intervals['joint'] else 'edges'}. "
    ) + _judge_groups(groups, "too narrow", lambda coverage: f"{coverage:.1%} inside")


def _judge_probabilities(probabilities: Mapping[str, Any]) -> str:
    def bias(gap: float) -> str:  # gap = share of true positives - mean probability
        return f"{100 * abs(gap):.1f} points too {'low' if gap > 0 else 'high'}"

    groups = probabilities["groups"]
    return (
        f"Probabilities are {bias(groups[0]['value'])} on average (95% confidence interval: "
        f"{bias(groups[0]['low'])} to {bias(groups[0]['high'])}). "
    ) + _judge_groups(groups, "miscalibrated", bias)


def _judge_groups(groups: list[dict], fault: str, describe: Callable[[float], str]) -> str:
    """Return a sentence that names the flagged groups. The first group holds all boxes."""
    if groups[0]["standard_error"] is None:
        return "There are too few boxes for a reliable check."
    flagged = [f"{_group_name(row)} ({describe(row['value'])})" for row in groups if row["flagged"]]
    if not flagged:
        return f"They are not significantly {fault} in any group."
    unlisted = len(flagged) - _MAX_LISTED_GROUPS
    more = f" and {unlisted} more" if unlisted > 0 else ""
    return f"They are {fault} for {', '.join(flagged[:_MAX_LISTED_GROUPS])}{more}."


def html_page(results: Mapping[str, Any], crops: Sequence[tuple[dict, Image.Image]]) -> str:
    """Return the report as HTML. ``crops`` pairs rows of ``suspects.csv`` with their pictures."""
    curves = [("", plots.against_threshold(results["curves"], results["best"]))]
    parts: list[Any] = [
        Gallery("Precision and recall", curves, "At IoU 0.5."),
        _accuracy_table(results),
    ]
    if groups := results["groups"]:
        rows = [[row["name"], f"{row['images']:,}", number(row["mAP"])] for row in groups]
        parts.append(Table("Accuracy by group", ["Group", "Images", "mAP"], rows))
    for name, title, column, spec in (
        ("intervals", "Coverage of the intervals", "Coverage", ".1%"),
        ("probabilities", "Probabilities", "Share of true positives - probability", "+.1%"),
    ):
        groups = (results[name] or {}).get("groups", [])
        for by_class in (False, True):
            if chosen := [row for row in groups if (row["kind"] == "class") == by_class]:
                parts.append(_group_table(title + " by class" * by_class, column, spec, chosen))
    if crops:
        note = "The label is red and the model's suggestion is green. Either one can be wrong."
        pictures = [(_caption(row), picture) for row, picture in crops]
        parts.append(Gallery("The most suspect labels", pictures, note, photos=True))
    return render(f"Evaluation on {Path(results['labels']).name}", verdict(results), parts)


def _accuracy_table(results: Mapping[str, Any]) -> Table:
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
    note = "Brackets show 95% bootstrap confidence intervals. Each threshold maximises F1."
    return Table("Accuracy", header, rows, note)


def _group_table(title: str, column: str, spec: str, groups: list[dict]) -> Table:
    groups = sorted(groups, key=lambda row: not row["flagged"] and row["kind"] != "all")
    rows = [
        [
            row["name"] if row["kind"] == "class" else _group_name(row),
            number(row["value"], spec) if row["standard_error"] is None else interval(row, spec),
            f"{row['boxes']:,}",
        ]
        for row in groups
    ]
    marked = [index for index, row in enumerate(groups) if row["flagged"]]
    note = "Marked rows are significantly off target, after correcting for the number of groups."
    return Table(title, ["", column, "Boxes"], rows, note, marked)


def _caption(row: Mapping[str, Any]) -> str:
    names = dict.fromkeys(filter(None, (row["class"], row["suggested_class"])))
    fault = row["kind"].replace("_", " ").capitalize()
    return f"{fault}, {row['score']:.2f}: {' → '.join(names)}\n{Path(row['image']).name}"
