"""Fit on some scenes of a results file, and check on the others all that the fit claims.

It repeats that over random splits, and prints how often each claim held.
"""

import argparse
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from tqdm import trange

from wlu_mmdet.apis.fitting.result import CROSS_VALIDATED, Comparison
from wlu_mmdet.core.bootstrap import Bootstrap
from wlu_mmdet.core.calibration.calibrator import Calibrator, required, thresholds_of
from wlu_mmdet.core.calibration.drift import image_figures
from wlu_mmdet.core.groups import probabilities_by_group
from wlu_mmdet.core.labelled import LabelledBoxes
from wlu_mmdet.core.quality import contains
from wlu_mmdet.core.table import BoxTable
from wlu_mmdet.datasets.results import read_results

Findings = dict[str, list[Any]]


def check_intervals(calibrator: Calibrator, new: LabelledBoxes, found: Findings) -> None:
    matches = new.match([0.5])
    boxes, objects = matches.pairs()
    coverage = contains(boxes.edge_intervals, objects.bboxes.clip(0, boxes.limits)).mean()
    found["coverage"].append(coverage)
    if calibrator.coverage_range:
        low, high = calibrator.coverage_range
        found["the stated range holds it"].append(low <= coverage <= high)
        found["width of that range"].append(high - low)
    classes = list(map(str, range(matches.objects.labels.max() + 1)))
    for row in probabilities_by_group(matches, classes, None, Bootstrap(new.scenes, 100)):
        if row["boxes"] >= 200 and row["kind"] in ("class", "size"):
            is_off = abs(row["value"]) > 0.02 + 1.96 * row["standard_error"]
            found["a group's probabilities are off by 2 points beyond chance"].append(is_off)


def check_thresholds(calibrator: Calibrator, new: LabelledBoxes, found: Findings) -> None:
    matches = new.match([0.5])
    objects, labels = matches.objects.labels[matches.counted], matches.detections.labels
    for name, target in ((n, t) for n in ("recall", "precision") for t in (0.5, 0.7, 0.8, 0.9)):
        chosen: Any = thresholds_of(
            calibrator, *(target if name == k else None for k in ("recall", "precision"))
        )
        kept = chosen.keep(matches.detections.map(torch.from_numpy)).numpy() & ~matches.ignored[0]
        for label in set(objects) & set(labels[kept]) & set(chosen.scores.nonzero()[:, 0].tolist()):
            own = matches.matched[0, kept & (labels == label)] >= 0
            margin = (
                own.sum() / ((objects == label).sum() if name == "recall" else len(own)) - target
            )
            found[f"a target {name} is met"].append(margin >= 0)
            if required(calibrator.counter).objects[label] >= 500:
                found[f"{name} over its target, with 500 objects"].append(margin)


def counts_of(table: BoxTable, images: int, label: int) -> np.ndarray:
    return np.bincount(table.images[table.labels == label], minlength=images)


def interval_score(truth: np.ndarray, low: np.ndarray, high: np.ndarray) -> float:
    scores = high - low + 20 * ((low - truth).clip(min=0) + (truth - high).clip(min=0))
    return scores[truth > 0].mean()


def check_counts(
    calibrator: Calibrator,
    fit: LabelledBoxes,
    raw: LabelledBoxes,
    new: LabelledBoxes,
    found: Findings,
) -> None:
    counter, objects = required(calibrator.counter), new.objects[~new.objects.crowd]
    counts = counter.of_images(new.boxes, new.sizes, 0.9)
    truth = np.column_stack([counts_of(objects, len(new), k) for k in range(counts.shape[1])])
    inside = (counts[..., 1] <= truth) & (truth <= counts[..., 2])
    found["count covered, in images that hold the class"].append(inside[truth > 0].mean())
    totals = counter.of_run(counts[..., 0].sum(axis=0), new.scenes, 0.9)
    for (_, low, high), total in zip(totals, truth.sum(axis=0), strict=True):
        found["total covered"] += [low <= total <= high] if np.isfinite(low) else []

    # The rival counts the boxes over the threshold that errs least, plus or minus a quantile.
    label = int(counter.objects.argmax())
    known, wanted = counts_of(fit.objects[~fit.objects.crowd], len(fit), label), truth[:, label]

    def over(boxes: LabelledBoxes, score: float) -> np.ndarray:
        return counts_of(boxes.boxes[boxes.boxes.scores >= score].numpy(), len(boxes), label)

    best = min(np.arange(0.05, 1, 0.05), key=lambda score: np.abs(over(fit, score) - known).mean())
    margin = np.quantile(np.abs(over(fit, best) - known)[known > 0], 0.9, method="higher")
    rival = interval_score(wanted, (over(raw, best) - margin).clip(min=0), over(raw, best) + margin)
    found["commonest class: error of the total"].append(totals[label, 0] / wanted.sum() - 1)
    found["  its size"].append(abs(totals[label, 0] / wanted.sum() - 1))
    found["  interval score"].append(interval_score(wanted, *counts[:, label, 1:].T))
    found["  that of the best threshold"].append(rival)


def check_drift(calibrator: Calibrator, new: LabelledBoxes, rng: Any, found: Findings) -> None:
    figures = image_figures(new.boxes, new.sizes)
    for start in rng.integers(len(new) - 100, size=20) if len(new) > 100 else ():
        rows = np.arange(start, start + 100)
        drift = required(calibrator.reference).compare(figures[rows], new.scenes.subset(rows))
        found["false alarm of drift, on 100 images in a row"].append(drift["detected"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results")
    parser.add_argument("labels")
    parser.add_argument("--fit", type=int, nargs="+", required=True, help="scenes, taken in turn")
    parser.add_argument("--splits", type=int, default=50)
    args = parser.parse_args()
    results, rng = read_results(args.results, args.labels), np.random.default_rng(0)
    everything, names = results.labelled, np.array([each.name for each in results.labels.images])
    found: Findings = defaultdict(list)
    for split in trange(args.splits, disable=None):
        chosen = rng.choice(everything.scenes.total, args.fit[split % len(args.fit)], replace=False)
        is_chosen = np.isin(everything.scenes.ids, chosen)
        fit, raw = (everything.subset(np.flatnonzero(rows)) for rows in (is_chosen, ~is_chosen))
        fit = fit.with_scenes(names[is_chosen].tolist())  # as it would find them alone
        calibrator = Calibrator(upgrade=True).fit_labelled(fit)
        new = raw.with_boxes(calibrator.annotate_all(raw.boxes, raw.sizes))
        found["gain in mAP"].append(gain := 100 * (new.mean_ap() - raw.mean_ap()))
        found["it loses over 0.1"].append(gain < -0.1)
        stated = Comparison.of(
            CROSS_VALIDATED, fit, required(calibrator.held_out), calibrator
        ).gains
        if stated:
            found["the stated lower bound exceeds it"].append(stated["mAP"]["low"] > gain + 0.005)
        check_intervals(calibrator, new, found)
        check_thresholds(calibrator, new, found)
        check_counts(calibrator, fit, raw, new, found)
        check_drift(calibrator, new, rng, found)
    print(everything.scenes)
    for name, values in found.items():
        print(f"{name}: mean {np.mean(values):.3f} of {len(values)}, least {np.min(values):.3f}")


if __name__ == "__main__":
    main()
