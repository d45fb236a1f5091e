"""``wlu evaluate``: check a model on labelled images, and the labels with the model."""

import json
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config

from ..core.errors import EDGES
from ..core.files import require_free, write_csv, write_text
from ..core.groups import coverage_by_group, probabilities_by_group
from ..core.matching import Matches, match
from ..core.precision import (
    class_precisions,
    mean_of_classes,
    precision_and_recall,
    resamples,
    with_interval,
)
from ..core.suspects import Suspect, find_suspects
from ..datasets.images import read_image
from ..engine.configs.stored import stored_datasets
from ..engine.data import labelled_images, shared_images, training_images_among
from ..engine.folding import fold_batch_norm
from ..engine.inference import use_engine
from ..engine.running import run_model
from ..report.drawing import draw_suspect
from ..report.evaluation import html_page
from .loading import build_detector, read_checkpoint

FORMAT_VERSION = 1
FILES = ("results.json", "suspects.csv", "report.html")
_RESAMPLES, _CROPS = 200, 24


def evaluate(
    cfg: Config,
    checkpoint: str,
    out: Path,
    group_by: str | None = None,
    mend: Sequence[str] = ("wlu", "calibrate"),
    overwrite: bool = False,
    bfloat16: bool = False,
) -> dict[str, Any]:
    """Run the model once on ``test_dataloader``, write ``FILES``, and return the first.

    Args:
        group_by: ``folder``, or a regular expression to look for in each image's path.
        mend: The command to name if the calibration does not hold.
    """
    require_free(*(out / name for name in FILES), overwrite=overwrite)
    images = labelled_images(cfg, "test")
    paths = [Path(images.get_data_info(row)["img_path"]) for row in range(len(images))]
    own = _own_groups(paths, group_by) if group_by else None
    classes, stored = images.metainfo["classes"], read_checkpoint(checkpoint)
    model = build_detector(cfg, stored, None)
    steps = model.wlu_plan().steps
    fitted_on = stored_datasets(stored, "calib_dataloader", "val_dataloader")
    fold_batch_norm(model)
    if bfloat16:
        use_engine(model, "bfloat16")
    outputs = run_model(model, cfg, images, "Evaluating")
    detections: Any = outputs.detect(model.test_cfg, steps.calibration)  # type: ignore[arg-type]
    matches = match(detections, outputs.objects)
    if not matches.counted.any():
        raise ValueError(f"{images.ann_file} has no boxes of the model's classes.")

    weights = resamples(len(images))[: 1 + _RESAMPLES]
    suspects = find_suspects(detections, outputs.objects, outputs.sizes.limits.numpy())
    results = dict(
        format_version=FORMAT_VERSION,
        labels=str(images.ann_file),
        images=len(images),
        trained_on=len(training_images_among(cfg, images)),
        calibrated_on=len(shared_images(cfg, images, fitted_on)) if steps.calibration else 0,
        **_accuracy(matches, classes, own, weights),
        intervals=None,
        probabilities=None,
        suspects=len(suspects),
    )
    if steps.calibration:
        groups = coverage_by_group(matches, vars(steps.coverage), classes, own, weights)
        results["intervals"] = dict(vars(steps.coverage), groups=groups)
    if "probabilities" in detections:
        groups = probabilities_by_group(matches, classes, own, weights)
        results["probabilities"] = dict(groups=groups)
    asked = [f"--level={steps.coverage.level}"] * (steps.coverage.level != 0.9)
    results["mend"] = shlex.join([*mend, *asked, *["--joint"] * steps.coverage.joint])
    results = json.loads(json.dumps(results), parse_constant=lambda _: None)  # JSON has no NaN

    rows = [_listed(each, paths, classes) for each in suspects]
    crops = [
        (row, draw_suspect(read_image(row["image"]), each.box, each.suggested_box))
        for row, each in zip(rows[:_CROPS], suspects, strict=False)
    ]
    page = html_page(results, crops)
    write_text(out / "results.json", json.dumps(results, indent=1, ensure_ascii=False))
    write_csv(out / "suspects.csv", list(_listed(_NO_SUSPECT, paths, classes)), rows)
    write_text(out / "report.html", page)
    return results


def _own_groups(paths: Sequence[Path], group_by: str) -> list[str]:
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
            "100 are needed. Give `folder`, or a pattern such as 'day|night'."
        )
    return groups


def _accuracy(
    matches: Matches, classes: Sequence[str], own: Sequence[str] | None, weights: np.ndarray
) -> dict[str, Any]:
    by_class = {label: 100 * aps for label, aps in class_precisions(matches, weights).items()}
    overall, curves = mean_of_classes(by_class, weights, matches), precision_and_recall(matches)
    overall[1:] += overall[0] - np.nanmedian(
        overall[1:], axis=0
    )  # resampling flatters rare classes
    names = sorted(set(own or ()))
    members = np.array([[each == name for each in own or ()] for name in names], float)
    of_groups: Any = []
    if own:
        of_groups = mean_of_classes(class_precisions(matches, members), members, matches)
    counts = np.bincount(matches.objects["labels"][matches.counted])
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


def _listed(suspect: Suspect, paths: Sequence[Path], classes: Sequence[str]) -> dict[str, Any]:
    row = dict(image=str(paths[suspect.image]), kind=suspect.kind, score=round(suspect.score, 4))
    for prefix, label, box in (("", *suspect[3:5]), ("suggested_", *suspect[5:])):
        row[f"{prefix}class"] = None if label is None else classes[label]
        edges = [round(value, 1) for value in box] if box else [None] * 4
        row |= {prefix + name: value for name, value in zip(EDGES, edges, strict=True)}
    return row
