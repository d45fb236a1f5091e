"""Format the results of ``wlu ablate`` as Markdown or as a self-contained HTML page."""

from collections.abc import Mapping
from typing import Any

from PIL import Image

from ..core.scenes import MIN_SCENES
from . import plots
from .intervals import coverage_table
from .page import Gallery, render
from .tables import Table, interval, number


def markdown(results: Mapping[str, Any]) -> str:
    """Return the tables of an ablation as Markdown."""
    return "\n".join(table.markdown() for table in _tables(results))


def html_page(results: Mapping[str, Any], example: Mapping[str, Image.Image]) -> str:
    """Return an HTML page with the tables, the plots and the captioned ``example`` images."""
    figures = {"Gains": plots.gains(results["rows"])}
    if results["uncertainty"]:
        title = f"Uncertainty against error: {results['shown']}"
        figures[title] = plots.uncertainty_against_error(results["uncertainty"])
    if results["delta_sweep"]:
        figures[f"The effect of delta: {results['shown']}"] = plots.delta_sweep(
            results["delta_sweep"]
        )
    if results["intervals"]:
        figures[f"Reliability: {results['shown']}"] = plots.reliability(results["intervals"])
    galleries = [Gallery(title, [("", picture)]) for title, picture in figures.items()]
    title = "One image before and after suppression"
    galleries.append(Gallery(title, list(example.items()), photos=True))
    seeds = ", ".join(map(str, results["seeds"]))
    line = f"{results['images']} images.{f' Means over seeds {seeds}.' if seeds else ''}"
    return render(
        f"Ablation on {results['data']}", lines=[line], parts=[*_tables(results), *galleries]
    )


def _tables(results: Mapping[str, Any]) -> list[Table]:
    tables = [accuracy_table(results), _false_positive_table(results), _cost_table(results)]
    if results["intervals"]:
        tables.append(coverage_table(results["intervals"]))
        tables[-1].title += f": {results['shown']}"
    return tables


def accuracy_table(results: Mapping[str, Any]) -> Table:
    """Return a table of every method's AP and its mAP gain over the first two references."""
    rows, metrics = results["rows"], ["mAP", "AP50", "AP75", "AP90"]
    references = list(rows[0]["gains"])[:2]

    def gain(values: Mapping[str, Any]) -> str:
        spread = values["seed_std"]
        return interval(values) + ("" if spread is None else f" ± {spread:.1f}")

    table = Table(
        "Accuracy",
        ["Method", *metrics, *(f"Gain over {name}" for name in references)],
        [
            [row["name"], *(number(row[name]) for name in metrics)]
            + ["" if name == row["name"] else gain(row["gains"][name]) for name in references]
            for row in rows
        ],
        "Brackets show the 95% confidence interval from a paired bootstrap over scenes. "
        f"{results['scenes']} With fewer than {MIN_SCENES} scenes there is none.",
    )
    if results["seeds"]:
        table.header.insert(1, "Weight")
        for cells, row in zip(table.rows, rows, strict=True):
            cells.insert(1, f"{row['weight']:g}")
        table.note += (
            " The number after ± is the standard deviation over seeds."
            " Weights were chosen on a split of the training data."
        )
    return table


def _false_positive_table(results: Mapping[str, Any]) -> Table:
    def counts(row: Mapping[str, Any], name: str) -> str:
        return " / ".join(number(count, ",.0f") for count in row[name])

    rows, score = results["rows"], results["fixed_score"]
    names = ("true_at_score", "false_at_score", "false_at_recall")
    return Table(
        "False positives at IoU 0.5 / 0.75 / 0.9",
        ["Method", f"True at score {score}", f"False at score {score}", "False at equal recall"],
        [[row["name"], *(counts(row, name) for name in names)] for row in rows],
        "Lowering all scores reduces the count at a fixed score without improving the detector. "
        f"At equal recall, every method has {counts(rows[0], 'true_at_recall')} true positives.",
    )


def _cost_table(results: Mapping[str, Any]) -> Table:
    return Table(
        "Cost",
        ["Method", "Parameters", "GFLOPs", "ms per image"],
        [
            [row["name"], f"{row['parameters']:,}", f"{row['flops'] / 1e9:.4f}", f"{row['ms']:.2f}"]
            for row in results["rows"]
        ],
        f"Batch 1, on {results['hardware']}. A multiply-add is two FLOPs.",
    )
