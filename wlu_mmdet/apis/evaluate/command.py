"""Measure detections against labels, and write the three files of ``wlu evaluate``."""

import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...core.boxes import EDGES
from ...core.calibration.calibrator import Calibrator
from ...core.coverage import Coverage
from ...core.files import require_free, write_csv, write_text
from ...core.groups import coverage_by_group, probabilities_by_group
from ...core.matching import Matches
from ...core.precision import (
    class_precisions,
    mean_of_classes,
    precision_and_recall,
    resamples,
    with_interval,
)
from ...core.suspects import Suspect, find_suspects
from ...report.drawing import draw_suspect
from ...report.evaluation import html_page
from ..inputs import Inputs, is_results_file, refuse_options
from .detections import of_checkpoint, of_results_file

FORMAT_VERSION = 1
FILES = ("results.json", "suspects.csv", "report.html")
_RESAMPLES, _CROPS = 200, 24


def evaluate(
    model: str | Path,
    labels: str | Path,
    *,
    out: str | Path,
    calibration: str | Path | None = None,
    group_by: str | None = None,
    config: Any = None,
    images: str | Path | None = None,
    split: str | None = None,
    rename: Mapping[str, str] | None = None,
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

    Returns:
        The content of ``results.json``. ``mAP``, ``AP50`` and ``AP75`` each have a ``value`` out of
        100, and the ``low`` and ``high`` of a 95% interval.
    """
    out, inputs = (
        Path(out),
        Inputs(model, labels, config, images, split, None, device, engine, rename),
    )
    require_free(*(out / name for name in FILES), overwrite=overwrite)
    if is_results_file(model):
        subject = of_results_file(inputs, calibration)
    else:
        refuse_options("a checkpoint", calibration=calibration)
        subject = of_checkpoint(inputs)
    classes, paths, calibrator = subject.classes, subject.paths, subject.calibrator
    groups = _image_groups(paths, group_by) if group_by else None
    labelled = subject.detect()
    matches = labelled.match()
    if not matches.counted.any():
        raise ValueError(f"{labels} has no boxes of the model's classes.")

    weights = resamples(len(labelled), _RESAMPLES)
    suspects = find_suspects(
        labelled.judged().numpy(), labelled.objects, labelled.sizes.limits.numpy()
    )
    results = dict(format_version=FORMAT_VERSION, images=len(labelled), **subject.facts)
    results |= _accuracy(matches, classes, groups, weights)
    results |= dict(intervals=None, probabilities=None, suspects=len(suspects))
    if calibrator:
        coverage = vars(calibrator.coverage)
        by_group = coverage_by_group(matches, coverage, classes, groups, weights)
        results["intervals"] = dict(coverage, groups=by_group)
    if labelled.boxes.probabilities is not None:
        by_group = probabilities_by_group(matches, classes, groups, weights)
        results["probabilities"] = dict(groups=by_group)
    results["mend"] = _calibrate_command(inputs, calibrator, out / "calibrated")
    results = json.loads(json.dumps(results), parse_constant=lambda _: None)  # JSON has no NaN

    rows = [_csv_row(each, paths, classes) for each in suspects]
    crops = [
        (row, draw_suspect(pixels, each.box, each.suggested_box))
        for row, each in zip(rows[:_CROPS], suspects, strict=False)
        if (pixels := subject.read(each.image, paths[each.image])) is not None
    ]
    page = html_page(results, crops)
    write_text(out / "results.json", json.dumps(results, indent=1, ensure_ascii=False))
    write_csv(out / "suspects.csv", list(_csv_row(_NO_SUSPECT, paths, classes)), rows)
    write_text(out / "report.html", page)
    return results


def _calibrate_command(inputs: Inputs, calibrator: Calibrator | None, out: Path) -> str:
    """Return the command that calibrates the model on these labels, with the same coverage."""
    rescores = is_results_file(inputs.model) and calibrator and calibrator.model.rescores
    words = ["wlu", "upgrade" if rescores else "calibrate", str(inputs.model), str(inputs.labels)]
    for name in ("images", "split", "config"):
        if isinstance(value := getattr(inputs, name), str | Path):
            words += [f"--{name}", str(value)]
    words += [f"--map={name}={meant}" for name, meant in (inputs.rename or {}).items()]
    coverage = calibrator.coverage if calibrator else Coverage()
    words += ["--out", str(out), *[f"--level={coverage.level}"] * (coverage.level != 0.9)]
    return shlex.join(words + ["--joint"] * coverage.joint)


def _image_groups(paths: Sequence[Path], group_by: str) -> list[str]:
    root = Path(os.path.commonpath([path.absolute().parent for path in paths]))
    names = [path.absolute().relative_to(root).as_posix() for path in paths]
    if group_by == "folder":
        groups = [name.split("/")[0] if "/" in name else "(other)" for name in names]
    else:
        try:
            hits = list(map(re.compile(group_by).search, names))
        except re.error as error:
            raise ValueError(f"--group-by is neither `folder` nor a pattern: {error}.") from None
        groups = [(hit and hit[min(hit.re.groups, 1)]) or "(other)" for hit in hits]
    if not 1 < (count := len(set(groups))) <= 100:
        raise ValueError(
            f"--group-by {group_by} gives {count} group(s) for names such as {names[0]}, and 2 to "
            "100 are needed. Give `folder`, or a pattern that matches a part of the names."
        )
    return groups


def _accuracy(
    matches: Matches, classes: Sequence[str], groups: Sequence[str] | None, weights: np.ndarray
) -> dict[str, Any]:
    by_class = {label: 100 * aps for label, aps in class_precisions(matches, weights).items()}
    overall, curves = mean_of_classes(by_class, weights, matches), precision_and_recall(matches)
    # A resample that lacks a rare class scores higher, so the interval is centred on the value.
    overall[1:] = (overall[1:] + overall[0] - np.nanmedian(overall[1:], axis=0)).clip(0, 100)
    names = sorted(set(groups or ()))
    members = np.array([[each == name for each in groups or ()] for name in names], float)
    of_groups: Any = []
    if groups:
        of_groups = mean_of_classes(class_precisions(matches, members), members, matches)
    counts = np.bincount(matches.objects.labels[matches.counted])
    return dict(
        objects=int(counts.sum()),
        mAP=with_interval(overall.mean(axis=1)),
        AP50=with_interval(overall[:, 0]),
        AP75=with_interval(overall[:, 5]),
        classes=[
            dict(
                name=classes[label],
                objects=int(counts[label]),
                mAP=with_interval(aps.mean(axis=1)),
                AP50=aps[0, 0],
                best=_best(precision_and_recall(matches, label)),
            )
            for label, aps in by_class.items()
        ],
        groups=[
            dict(name=name, images=int(row.sum()), mAP=100 * aps.mean())
            for name, row, aps in zip(names, members, of_groups, strict=True)
        ],
        curves={name: values.tolist() for name, values in curves.items()},
        best=_best(curves),
    )


def _best(curves: dict[str, np.ndarray]) -> dict[str, float]:
    """The threshold with the highest F1."""
    return {name: float(values[curves["F1"].argmax()]) for name, values in curves.items()}


_NO_SUSPECT = Suspect(0, "", 0, None, None, None, None)


def _csv_row(suspect: Suspect, paths: Sequence[Path], classes: Sequence[str]) -> dict[str, Any]:
    row = dict(image=str(paths[suspect.image]), kind=suspect.kind, score=round(suspect.score, 4))
    for prefix, label, box in (("", *suspect[3:5]), ("suggested_", *suspect[5:])):
        row[f"{prefix}class"] = None if label is None else classes[label]
        edges = [round(value, 1) for value in box] if box else [None] * 4
        row |= {prefix + name: value for name, value in zip(EDGES, edges, strict=True)}
    return row
