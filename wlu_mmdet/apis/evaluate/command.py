"""Measure detections against labels, and write the three files of ``wlu evaluate``."""

import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...core.accuracy import accuracy, accuracy_by_group, at_thresholds, confusion
from ...core.bootstrap import Bootstrap
from ...core.boxes import EDGES
from ...core.calibration.calibrator import thresholds_of
from ...core.calibration.thresholds import Thresholds
from ...core.coverage import Coverage
from ...core.files import as_json, require_free, write_csv, write_json, write_text
from ...core.groups import coverage_by_group, probabilities_by_group, reliability
from ...core.labelled import LabelledBoxes
from ...core.matching import Matches
from ...core.scenes import match_names, relative_names
from ...core.suspects import Suspect, find_suspects
from ...core.table import BoxTable
from ...report.drawing import draw_suspect
from ...report.evaluation import html_page
from ..inputs import Inputs, is_results_file, refuse_options
from .against import image_order, paired_difference
from .detections import Subject, of_checkpoint, of_results_file

FORMAT_VERSION = 1
FILES = ("results.json", "suspects.csv", "report.html")
_RESAMPLES, _CROPS, _CROPS_PER_IMAGE = 200, 24, 2


def evaluate(
    model: str | Path,
    labels: str | Path,
    *,
    out: str | Path,
    calibration: str | Path | None = None,
    group_by: str | None = None,
    against: str | Path | None = None,
    recall: float | None = None,
    precision: float | None = None,
    suspects: bool = True,
    config: Any = None,
    images: str | Path | None = None,
    split: str | None = None,
    rename: Mapping[str, str] | None = None,
    scenes: str | None = None,
    tile: int | None = None,
    device: str | None = None,
    engine: str = "auto",
    overwrite: bool = False,
) -> dict[str, Any]:
    """Measure accuracy, coverage and probabilities on labelled images, and look for wrong labels.

    The other arguments are those of :func:`wlu_mmdet.calibrate`.

    Args:
        model: A checkpoint, ``detr-resnet-50``, or a COCO results file.
        labels: COCO, Pascal VOC or YOLO labels; for a results file, COCO labels.
        out: The folder for ``results.json``, ``suspects.csv`` and ``report.html``.
        calibration: For a results file, its ``calibration.safetensors``.
        group_by: Also report by ``folder``, or by a regular expression's match in each path.
        against: Another checkpoint or results file, for the paired difference in AP. It is taken
            as it is: ``calibration``, ``config``, ``tile`` and ``engine`` are not for it.
        recall: Measure at the thresholds that the calibration chooses for this recall.
        precision: Likewise.
        suspects: Look for wrong labels.

    Returns:
        The content of ``results.json``. ``mAP``, ``AP50`` and ``AP75`` each have a ``value`` out of
        100, and the ``low`` and ``high`` of a 95% interval.
    """
    out = Path(out)
    inputs = Inputs(
        model, labels, config, images, split, None, device, engine, rename, scenes, tile
    )
    require_free(*(out / name for name in FILES), overwrite=overwrite)
    subject, other = (
        _subject(inputs, calibration, suspects),
        against and _subject(_other(inputs, against)),
    )
    if other:
        image_order(subject, other)  # raises now, and not after both models have run
    thresholds = thresholds_of(subject.calibrator, recall, precision)
    groups = _image_groups(subject.paths, group_by) if group_by else None
    labelled = subject.detect()
    if not (matches := labelled.match()).counted.any():
        raise ValueError(f"{labels} has no boxes of the model's classes.")

    bootstrap, classes = Bootstrap(labelled.scenes, _RESAMPLES), subject.classes
    results = dict(format_version=FORMAT_VERSION, images=len(labelled), **subject.facts)
    results |= dict(scenes=labelled.scenes.total, **accuracy(matches, classes, bootstrap))
    thresholds = thresholds or Thresholds.fixed(results["best"]["threshold"])
    results["notes"] += [str(labelled.scenes), *thresholds.notes(classes)]

    def keep(detections: BoxTable) -> np.ndarray:
        return thresholds.keep(detections.map(torch.from_numpy)).numpy()

    kept, target = (
        keep(matches.detections),
        ("recall" if recall else "precision", recall or precision),
    )
    results["thresholds"] = _at_thresholds(matches, kept, bootstrap, thresholds, classes, target)
    results["confusion"] = confusion(matches, kept, classes)
    results["groups"] = accuracy_by_group(labelled, groups, keep) if groups else []
    results |= _calibration_checks(subject, matches, groups, bootstrap)
    results["against"] = None
    if other:
        difference = paired_difference(subject, matches, other, bootstrap)
        results["against"] = dict(difference, model=str(against))
    rows, crops = _suspects(subject, labelled) if suspects else ([], [])
    results["suspects"] = len(rows) if suspects else None
    results["mend"] = _calibrate_command(inputs, subject, out / "calibrated")

    page = html_page(as_json(results), crops)
    write_csv(out / "suspects.csv", list(_csv_row(_NO_SUSPECT, subject.paths, classes)), rows)
    write_text(out / "report.html", page)
    return write_json(out / "results.json", results)


def _subject(
    inputs: Inputs, calibration: str | Path | None = None, needs_images: bool = False
) -> Subject:
    if is_results_file(inputs.model):
        return of_results_file(inputs, calibration, needs_images)
    refuse_options("a checkpoint", calibration=calibration)
    return of_checkpoint(inputs)


def _other(inputs: Inputs, model: str | Path) -> Inputs:
    """Return the inputs of the model of ``--against``, on the same images."""
    if is_results_file(model):
        return Inputs(model, inputs.labels, images=inputs.images)
    return replace(inputs, model=model, config=None, tile=None, engine="auto")


def _at_thresholds(
    matches: Matches,
    kept: np.ndarray,
    bootstrap: Bootstrap,
    thresholds: Thresholds,
    classes: Sequence[str],
    target: tuple[str, float | None],
) -> dict[str, Any]:
    """Measure the ``kept`` boxes. For a target, flag the classes that clearly fall short of it."""
    (measure, wanted), scores, rows = target, thresholds.by_class(classes), []
    for label in np.unique(matches.objects.labels[matches.counted]).tolist() if wanted else ():
        row, score = at_thresholds(matches, kept, bootstrap, label), scores[classes[label]]
        is_short = bool(score and row[measure]["high"] < wanted)
        rows.append(dict(row, name=classes[label], threshold=score, flagged=is_short))
    return dict(at_thresholds(matches, kept, bootstrap), target=thresholds.target, classes=rows)


def _calibration_checks(
    subject: Subject, matches: Matches, groups: Sequence[str] | None, bootstrap: Bootstrap
) -> dict[str, Any]:
    checks: dict[str, Any] = dict(intervals=None, probabilities=None)
    if subject.calibrator:
        coverage = vars(subject.calibrator.coverage)
        by_group = coverage_by_group(matches, coverage, subject.classes, groups, bootstrap)
        checks["intervals"] = dict(coverage, groups=by_group)
    if matches.detections.probabilities is not None:
        by_group = probabilities_by_group(matches, subject.classes, groups, bootstrap)
        checks["probabilities"] = dict(groups=by_group, reliability=reliability(matches, bootstrap))
    return checks


def _suspects(subject: Subject, labelled: LabelledBoxes) -> tuple[list[dict], list[tuple]]:
    """Return the rows of ``suspects.csv``, and the first rows again with their pictures."""
    found = find_suspects(
        labelled.judged().numpy(), labelled.objects, labelled.sizes.limits.numpy()
    )
    rows = [_csv_row(each, subject.paths, subject.classes) for each in found]
    shown: Counter = Counter()
    crops = []
    for row, each in zip(rows, found, strict=True):
        if shown.total() < _CROPS and shown[each.image] < _CROPS_PER_IMAGE:
            shown[each.image] += 1
            if (pixels := subject.read(each.image, subject.paths[each.image])) is not None:
                crops.append((row, draw_suspect(pixels, each.box, each.suggested_box)))
    return rows, crops


def _calibrate_command(inputs: Inputs, subject: Subject, out: Path) -> str | None:
    """Return the command that calibrates the model on these labels, unless they are for testing."""
    labels, calibrator = Path(subject.facts["labels"]), subject.calibrator
    names = (subject.split, labels.parent.name, *re.findall("[a-z]+", labels.stem.lower()))
    if {"test", "testing"} & {inputs.split, *names}:
        return None
    upgrades = is_results_file(inputs.model) and calibrator and calibrator.model.upgrades
    words = ["wlu", "upgrade" if upgrades else "calibrate", str(inputs.model), str(inputs.labels)]
    for name in ("images", "split", "config", "scenes", "tile"):
        if isinstance(value := getattr(inputs, name), str | Path | int):
            words += [f"--{name}", str(value)]
    words += [f"--map={name}={meant}" for name, meant in (inputs.rename or {}).items()]
    coverage = calibrator.coverage if calibrator else Coverage()
    words += ["--out", str(out), *[f"--level={coverage.level}"] * (coverage.level != 0.9)]
    return shlex.join(words + ["--joint"] * coverage.joint)


def _image_groups(paths: Sequence[Path], group_by: str) -> list[str]:
    names = relative_names(paths)
    groups = [key or "(other)" for key in match_names(names, group_by, "--group-by")]
    if not 1 < (count := len(set(groups))) <= 100:
        raise ValueError(
            f"--group-by {group_by} gives {count} group(s) for names such as {names[0]}, and 2 to "
            "100 are needed. Give `folder`, or a pattern that matches a part of the names."
        )
    return groups


_NO_SUSPECT = Suspect(0, "", 0, None, None, None, None)


def _csv_row(suspect: Suspect, paths: Sequence[Path], classes: Sequence[str]) -> dict[str, Any]:
    row = dict(image=str(paths[suspect.image]), kind=suspect.kind, score=round(suspect.score, 4))
    for prefix, label, box in (("", *suspect[3:5]), ("suggested_", *suspect[5:])):
        row[f"{prefix}class"] = None if label is None else classes[label]
        edges = [round(value, 1) for value in box] if box else [None] * 4
        row |= {prefix + name: value for name, value in zip(EDGES, edges, strict=True)}
    return row
