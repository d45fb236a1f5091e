"""Write the records of ``predictions.json`` as COCO, YOLO or CSV.

Every writer in ``FORMATS`` returns the paths of the files that it wrote.
"""

import json
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import yaml

from ...core.calibration.features import MEASURES
from ...core.files import replacing, write_csv, write_text
from .inputs import distinct_stems


def _copy_images(records: list[dict], folder: Path) -> list[Path]:
    """Copy the images into one folder. Labelling tools refuse links, or edit the originals."""
    folder.mkdir(parents=True, exist_ok=True)
    sources = [Path(record["path"]) for record in records]
    stems = distinct_stems([Path(source.name) for source in sources])
    copies = [folder / f"{stem}{file.suffix}" for stem, file in zip(stems, sources, strict=True)]
    for copy, source in zip(copies, sources, strict=True):
        with replacing(copy) as scratch:
            shutil.copyfile(source, scratch)
    return copies


def _write_coco(records: list[dict], classes: Sequence[str], out: Path) -> list[Path]:
    copies = _copy_images(records, out / "coco" / "images")
    images: list[dict] = []
    annotations: list[dict] = []
    for number, (record, copy) in enumerate(zip(records, copies, strict=True), 1):
        sizes = dict(width=record["width"], height=record["height"])
        images.append(dict(id=number, file_name=copy.name, **sizes))
        for detection in record["detections"]:
            x1, y1, x2, y2 = detection["box"]
            annotation = dict(
                id=len(annotations) + 1, image_id=number, category_id=detection["label"] + 1
            )
            annotation |= dict(
                bbox=[x1, y1, x2 - x1, y2 - y1], area=(x2 - x1) * (y2 - y1), iscrowd=0
            )
            others = {k: v for k, v in detection.items() if k not in ("class", "label", "box")}
            annotations.append(annotation | others)
    categories = [dict(id=label + 1, name=name) for label, name in enumerate(classes)]
    content = dict(info={}, images=images, categories=categories, annotations=annotations)
    write_text(file := out / "coco" / "annotations.json", json.dumps(content))
    return [file, *copies]


def _write_yolo(records: list[dict], classes: Sequence[str], out: Path) -> list[Path]:
    copies = _copy_images(records, out / "yolo" / "images")
    texts = [out / "yolo" / "labels" / f"{copy.stem}.txt" for copy in copies]
    for record, text in zip(records, texts, strict=True):
        rows, size = [], (record["width"], record["height"])
        for detection in record["detections"]:
            start, end = (np.reshape(detection["box"], (2, 2)) / size).clip(0, 1)
            numbers = (f"{value:.6f}" for value in (*(start + end) / 2, *end - start))
            rows.append(f"{detection['label']} {' '.join(numbers)}\n")
        write_text(text, "".join(rows))
    settings = dict(train="images", val="images", nc=len(classes), names=list(classes))
    write_text(file := out / "yolo" / "data.yaml", yaml.safe_dump(settings, sort_keys=False))
    return [file, *texts, *copies]


def _write_csv(records: list[dict], classes: Sequence[str], out: Path) -> list[Path]:
    edges, rows = MEASURES[:4], []
    for record in records:
        for detection in record["detections"]:
            row = {"image": record["path"]} | {
                k: record[k] for k in ("frame", "time") if k in record
            }
            row |= {k: detection[k] for k in ("class", "score", "probability") if k in detection}
            row |= zip(edges, detection["box"], strict=True)
            stds = detection.get("edge_stds", ())
            row |= zip((f"{edge}_std" for edge in edges), stds, strict=False)
            intervals = detection.get("edge_intervals", []) + detection.get("size_intervals", [])
            for name, (low, high) in zip(MEASURES, intervals, strict=False):
                row |= {f"{name}_low": low, f"{name}_high": high}
            rows.append(row)
    header = ["image", "class", "score", *edges, *(name for row in rows for name in row)]
    write_csv(file := out / "predictions.csv", list(dict.fromkeys(header)), rows)
    return [file]


FORMATS: dict[str, Callable[[list[dict], Sequence[str], Path], list[Path]]] = dict(
    coco=_write_coco, yolo=_write_yolo, csv=_write_csv
)
