"""What ``wlu evaluate`` found, as a verdict and as a page."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from . import plots
from .page import Gallery, render
from .tables import Table, interval, number

_NAMED_FAULTS = 4


def verdict(results: Mapping[str, Any]) -> list[str]:
    best = results["best"]
    lines = [
        f"mAP {interval(results['mAP'], '.1f')} on {results['images']:,} images with "
        f"{results['objects']:,} objects.",
        f"Use a score threshold of {best['threshold']:.2f}: precision {best['precision']:.0%}, "
        f"recall {best['recall']:.0%}.",
    ]
    if results["trained_on"]:
        lines.append(
            f"The model trained on {results['trained_on']:,} of these images. Its figures are too "
            "good there, and it has learnt some of their wrong labels."
        )
    if results["calibrated_on"]:
        lines.append(
            f"The model's calibration set has {results['calibrated_on']:,} of these images. Its "
            "intervals and probabilities hold there by construction, so judge them on others."
        )
    failed = False
    for name, spec in (("intervals", ".1%"), ("probabilities", "+.1%")):
        if groups := (results[name] or {}).get("groups"):
            faults = [f"{_named(row)} ({row['value']:{spec}})" for row in groups if row["flagged"]]
            lines.append(_judged(name, results[name], faults))
            failed |= bool(faults)
    if not results["intervals"]:
        lines.append(f"This model has no intervals. To fit them: {results['mend']}")
    elif failed:
        lines.append(f"To calibrate on these images: {results['mend']}")
        if any(row["flagged"] and row["kind"] == "group" for row in results["intervals"]["groups"]):
            lines.append("That mends the average. For a group to hold, calibrate on it alone.")
    return [
        *lines,
        f"suspects.csv ranks {results['suspects']:,} labels to check. Start at the top.",
    ]


def _named(row: Mapping[str, Any]) -> str:
    return "all" if row["kind"] == "all" else f"{row['kind']} {row['name']}"


def _judged(name: str, part: Mapping[str, Any], faults: list[str]) -> str:
    overall = part["groups"][0]
    if name == "intervals":
        text = f"The {part['level'] * 100:g}% intervals cover {interval(overall, '.1%')}."
    else:
        text = f"The probabilities are off from the share of hits by {interval(overall, '+.1%')}."
    if overall["standard_error"] is None:
        return f"{text} These are too few boxes to judge by."
    if not faults:
        return f"{text} They hold in every group, as far as these data can tell."
    more = f" and {len(faults) - _NAMED_FAULTS} more" if len(faults) > _NAMED_FAULTS else ""
    return f"{text} They do NOT hold for {', '.join(faults[:_NAMED_FAULTS])}{more}."


def html_page(results: Mapping[str, Any], crops: Sequence[tuple[dict, Image.Image]]) -> str:
    curves = [("", plots.against_threshold(results["curves"], results["best"]))]
    parts: list[Any] = [Gallery("Precision and recall", curves, "At IoU 0.5."), _accuracy(results)]
    if groups := results["groups"]:
        rows = [[row["name"], f"{row['images']:,}", number(row["mAP"])] for row in groups]
        parts.append(Table("Accuracy by group", ["Group", "Images", "mAP"], rows))
    for name, title, column, spec in (
        ("intervals", "Coverage of the intervals", "Coverage", ".1%"),
        ("probabilities", "Probabilities", "Hits less probability", "+.1%"),
    ):
        groups = (results[name] or {}).get("groups", [])
        for by_class in (False, True):
            if chosen := [row for row in groups if (row["kind"] == "class") == by_class]:
                parts.append(_groups(title + " by class" * by_class, column, spec, chosen))
    if crops:
        note = "The label is red, and the suggestion green. The model may be the one that is wrong."
        pictures = [(_caption(row), picture) for row, picture in crops]
        parts.append(Gallery("The most suspect labels", pictures, note, photos=True))
    return render(f"Evaluation on {Path(results['labels']).name}", verdict(results), parts)


def _accuracy(results: Mapping[str, Any]) -> Table:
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
    note = "Brackets hold 95% intervals from resampling the images. A threshold has the best F1."
    return Table("Accuracy", header, rows, note)


def _groups(title: str, column: str, spec: str, groups: list[dict]) -> Table:
    groups = sorted(groups, key=lambda row: not row["flagged"] and row["kind"] != "all")
    rows = [
        [
            row["name"] if row["kind"] == "class" else _named(row),
            number(row["value"], spec) if row["standard_error"] is None else interval(row, spec),
            f"{row['boxes']:,}",
        ]
        for row in groups
    ]
    marked = [index for index, row in enumerate(groups) if row["flagged"]]
    note = "A row is marked if it is off by more than chance explains, among so many groups."
    return Table(title, ["", column, "Boxes"], rows, note, marked)


def _caption(row: Mapping[str, Any]) -> str:
    names = dict.fromkeys(filter(None, (row["class"], row["suggested_class"])))
    fault = row["kind"].replace("_", " ").capitalize()
    return f"{fault}, {row['score']:.2f}: {' → '.join(names)}\n{Path(row['image']).name}"
