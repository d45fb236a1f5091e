"""Load a generated label file of COCO train2017's size with CocoDataset and with WLUDataset."""

import argparse
import json
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
from mmdet.datasets import CocoDataset
from PIL import Image

from wlu_mmdet.datasets.dataset import WLUDataset
from wlu_mmdet.engine.logs import quietly

BOXES_PER_IMAGE = 7.3  # as in COCO


def write_labels(folder: Path, boxes: int, points: int) -> None:
    """Write ``labels.json``, and its images as links to one file."""
    rng, count = np.random.default_rng(0), round(boxes / BOXES_PER_IMAGE)
    Image.new("RGB", (640, 480)).save(folder / "image.jpg")
    images = [dict(id=i, file_name=f"{i}.jpg", width=640, height=480) for i in range(count)]
    for i in range(count):
        (folder / f"{i}.jpg").symlink_to("image.jpg")
    annotations = [
        dict(
            id=i + 1,
            image_id=int(rng.integers(count)),
            category_id=i % 80,
            bbox=box,
            area=box[2] * box[3],
            iscrowd=0,
            segmentation=[rng.uniform(0, 480, 2 * points).round(2).tolist()],
        )
        for i, box in enumerate(rng.uniform(2, 240, (boxes, 4)).round(2).tolist())
    ]
    categories = [dict(id=i, name=name) for i, name in enumerate(CocoDataset.METAINFO["classes"])]
    content = dict(images=images, annotations=annotations, categories=categories)
    (folder / "labels.json").write_text(json.dumps(content))


def load(kind: type, folder: Path) -> tuple[float, float]:
    """Return the seconds, and the GB that loading adds to the process's peak (on Linux)."""
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    with quietly():
        kind(ann_file=str(folder / "labels.json"), data_prefix=dict(img=str(folder)))
    seconds = time.perf_counter() - start
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--boxes", type=int, default=860_000)
    parser.add_argument("--points", type=int, default=28, help="in each box's polygon")
    args = parser.parse_args()

    def in_new_process(job: Callable, *inputs: object) -> Any:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            return pool.submit(job, *inputs).result()

    with tempfile.TemporaryDirectory() as folder:
        in_new_process(write_labels, Path(folder), args.boxes, args.points)
        for kind in (CocoDataset, WLUDataset):
            seconds, gigabytes = in_new_process(load, kind, Path(folder))
            print(f"{kind.__name__}: {seconds:.1f} s, {gigabytes:.2f} GB")


if __name__ == "__main__":
    main()
