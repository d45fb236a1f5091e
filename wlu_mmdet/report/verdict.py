"""Say what the results of ``wlu evaluate`` mean, and what to do about them."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..core.boxes import EDGES
from ..core.scenes import MIN_SCENES
from .tables import interval

_MAX_LISTED = 4  # groups or classes that a finding names


class Finding(NamedTuple):
    """One statement of the verdict."""

    topic: str
    text: str
    is_problem: bool = False


def verdict(results: Mapping[str, Any]) -> list[str]:
    """Return the lines that the command prints: the findings, and then what to do."""
    return [each.text for each in findings(results)] + advice(results)


def findings(results: Mapping[str, Any]) -> list[Finding]:
    """Return what was found, with what makes the figures unreliable first."""
    found = [*_on_the_images(results), *_on_accuracy(results)]
    if results["against"]:
        found.append(_on_the_difference(results["against"]))
    if (results["intervals"] or {}).get("groups"):
        found.append(_on_intervals(results["intervals"]))
    if (results["probabilities"] or {}).get("groups"):
        found.append(_on_probabilities(results["probabilities"]["groups"]))
    return found


def advice(results: Mapping[str, Any]) -> list[str]:
    """Return the steps that the findings call for."""
    parts = [(results[name] or {}).get("groups", []) for name in ("intervals", "probabilities")]
    flagged, steps = [row for rows in parts for row in rows if row["flagged"]], []
    if flagged or not results["intervals"]:
        need = "Calibrate again" if flagged else "This model has no intervals. Calibrate it"
        how = "on other labelled images like these. These are the test split, so keep them apart."
        steps.append(
            f"{need} on these images: {results['mend']}" if results["mend"] else f"{need} {how}"
        )
    if any(row["kind"] == "group" for row in flagged):
        steps.append("That corrects the average. To correct one group, calibrate on it alone.")
    if results["suspects"]:
        steps.append(
            f"suspects.csv ranks {results['suspects']:,} labels to check. Start at the top."
        )
    return steps


def group_name(row: Mapping[str, Any]) -> str:
    """Return the words for a row of ``coverage_by_group`` or ``probabilities_by_group``."""
    if row["kind"] == "edge" and row["name"] not in EDGES:
        return f"box {row['name']}s"
    if row["kind"] == "group":
        return row["name"]
    return "all boxes" if row["kind"] == "all" else f"{row['kind']} {row['name']}"


def _on_the_images(results: Mapping[str, Any]) -> Iterator[Finding]:
    if count := results["trained_on"]:
        effect = "so the results are too optimistic, and fewer wrong labels are found"
        yield Finding("Images", f"The model trained on {count:,} of these images, {effect}.", True)
    if count := results["calibrated_on"]:
        effect = "Its intervals and probabilities were fitted to them, so evaluate on other images."
        text = f"The model's calibration set has {count:,} of these images. {effect}"
        yield Finding("Images", text, True)
    if results["mAP"]["low"] is None:
        text = f"Fewer than {MIN_SCENES} scenes have objects, so no figure has an interval."
        yield Finding("Images", text, True)


def _on_accuracy(results: Mapping[str, Any]) -> Iterator[Finding]:
    data = f"{results['images']:,} images with {results['objects']:,} objects"
    yield Finding("Accuracy", f"mAP {interval(results['mAP'], '.1f')} on {data}.")
    chosen = results["thresholds"]
    if not results["best"]["recall"]:
        text = "The model finds none of the objects. Are these images like its training set?"
        yield Finding("Missed objects", text, True)
        return
    where = f"With the thresholds for {chosen['target']}"
    if not chosen["target"]:
        where = f"At a score threshold of {results['best']['threshold']:.2f}, which has the best F1"
    recall, precision = (interval(chosen[name], ".0%") for name in ("recall", "precision"))
    missed = f"So {1 - chosen['recall']['value']:.0%} of the objects are missed."
    yield Finding(
        "Missed objects", f"{where}, recall is {recall} and precision {precision}. {missed}"
    )
    if short := [row["name"] for row in chosen["classes"] if row["flagged"]]:
        yield Finding("Target", f"These classes clearly fall short of it: {_listed(short)}.", True)


def _on_the_difference(against: Mapping[str, Any]) -> Finding:
    def sign(gain: Mapping[str, Any]) -> int:
        return 0 if gain["low"] is None else (gain["low"] > 0) - (gain["high"] < 0)

    outcome = ("The difference is within chance.", "This model is better.", "This model is worse.")
    text = f"Against {Path(against['model'])}: {interval(against['mAP'], '+.2f')} mAP"
    text += (
        f", over the {count} classes of both." if (count := len(against["classes"])) > 1 else "."
    )
    if against["mAP"]["low"] is not None:
        text += f" {outcome[sign(against['mAP'])]}"
    return Finding("Comparison", text, sign(against["mAP"]) < 0)


def _on_intervals(intervals: Mapping[str, Any]) -> Finding:
    groups, level = intervals["groups"], intervals["level"]
    text = (
        f"The {level * 100:g}% intervals contain {interval(groups[0], '.1%')} of the "
        f"ground-truth {'boxes' if intervals['joint'] else 'edges'}."
    )
    fine = "That is as promised, to within chance or 2 points."
    if (groups[0]["low"] or 0) > level + 0.02:
        fine = "They are wider than they need to be, which is safe."
    return _judged("Intervals", text, groups, fine, "too narrow", lambda x: f"{x:.1%} inside")


def _on_probabilities(groups: list[dict]) -> Finding:
    def bias(gap: float) -> str:  # gap = share of true positives - mean probability
        return f"{100 * abs(gap):.1f} points too {'low' if gap > 0 else 'high'}"

    text = f"Probabilities are {bias(groups[0]['value'])} on average."
    fine = "That does not matter, as it is within chance or 3 points."
    return _judged("Probabilities", text, groups, fine, "clearly off", bias)


def _judged(
    topic: str,
    text: str,
    groups: list[dict],
    fine: str,
    fault: str,
    describe: Callable[[float], str],
) -> Finding:
    """Add to ``text`` whether it matters. The first group holds all boxes."""
    if groups[0]["standard_error"] is None:
        return Finding(topic, f"{text} There are too few boxes or scenes for a reliable check.")
    flagged = [f"{group_name(row)} ({describe(row['value'])})" for row in groups if row["flagged"]]
    if flagged:
        return Finding(topic, f"{text} They are {fault} for {_listed(flagged)}.", True)
    untested = [row for row in groups if row["kind"] == "group" and row["low"] is None]
    if untested:  # such as one camera, which is one scene
        ends = (describe(each(row["value"] for row in untested)) for each in (min, max))
        fine += " {} of your groups are too small to test; they run from {} to {}.".format(
            len(untested), *ends
        )
    return Finding(topic, f"{text} {fine} No tested group is clearly off.")


def _listed(names: list[str]) -> str:
    unlisted = len(names) - _MAX_LISTED
    return ", ".join(names[:_MAX_LISTED]) + (f" and {unlisted} more" if unlisted > 0 else "")
