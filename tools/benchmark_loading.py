"""Time what a dataloader's worker spends on one training image, beside stock MMDetection's.

The time is the worker's own CPU time, so it includes the hand-over to the main process.
"""

import argparse
import itertools
import statistics
from pathlib import Path
from typing import Any

import psutil

from wlu_mmdet import WLURunner
from wlu_mmdet.engine.configs.files import load_config
from wlu_mmdet.engine.logs import quietly

CONFIGS = {
    "The paper's config, 608 px": "yolo_wlu_d53_416",
    "Stock, 320 to 608 px": "mmdet::yolo/yolov3_d53_8xb8-ms-608-273e_coco.py",
    "Stock, 320 to 416 px": "mmdet::yolo/yolov3_d53_8xb8-ms-416-273e_coco.py",
}
BATCH_SIZE, BATCHES, ROUNDS = 8, 20, 7


def start_worker(config: str, labels: Path, images: Path) -> Any:
    settings = load_config(config).train_dataloader
    settings.update(batch_size=BATCH_SIZE, num_workers=1, sampler=dict(type="InfiniteSampler"))
    settings.dataset.update(data_root="", ann_file=str(labels), data_prefix=dict(img=str(images)))
    with quietly():
        return iter(WLURunner.build_dataloader(settings, seed=0))


def milliseconds_per_image(batches: Any) -> float:
    worker = psutil.Process(batches._workers[0].pid)
    before = sum(worker.cpu_times()[:2])
    for _ in itertools.islice(batches, BATCHES):
        pass
    return 1e3 * (sum(worker.cpu_times()[:2]) - before) / (BATCHES * BATCH_SIZE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", type=Path, help="a COCO file with COCO's classes")
    parser.add_argument("images", type=Path, help="the folder of its images")
    args = parser.parse_args()
    loaders = [start_worker(config, args.labels, args.images) for config in CONFIGS.values()]
    rounds = [list(map(milliseconds_per_image, loaders)) for _ in range(1 + ROUNDS)][1:]
    times = [statistics.median(column) for column in zip(*rounds, strict=True)]
    print("| Pipeline | ms an image | The first row's share of it |\n|---|---|---|")
    for name, milliseconds in zip(CONFIGS, times, strict=True):
        print(f"| {name} | {milliseconds:.1f} | {times[0] / milliseconds:.2f} |")


if __name__ == "__main__":
    main()
