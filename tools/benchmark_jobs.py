"""Time whole jobs beside stock MMDetection, on inputs made from a config's test images.

CONFIG and CHECKPOINT are what `wlu upgrade` wrote, for a config with COCO labels. Models are
loaded outside the timing.
"""

import argparse
import itertools
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from mmdet.apis import DetInferencer
from mmengine.config import Config
from mmengine.runner import Runner

from wlu_mmdet import Predictor, WLURunner
from wlu_mmdet.apis.predict.command import Output, predict_files
from wlu_mmdet.apis.predict.video import read_frames
from wlu_mmdet.datasets.pipelines import innermost
from wlu_mmdet.engine.configs.files import copy_config, load_config
from wlu_mmdet.engine.data import labelled_images
from wlu_mmdet.engine.logs import quietly
from wlu_mmdet.engine.timing import median_seconds
from wlu_mmdet.experiments.benchmark.whole_models import stock_detector

CPU = torch.device("cpu")
_PLACES = ("data_root", "ann_file", "data_prefix")
Rows = Iterator[tuple[str, list[float]]]  # the work, and our seconds and stock's


def _images(cfg: Config, count: int) -> list[np.ndarray]:
    data = labelled_images(cfg, "test")
    return [cv2.imread(data.get_data_info(row)["img_path"]) for row in range(count)]  # type: ignore


def files(cfg: Config, checkpoint: str, folder: Path) -> Rows:
    (photos := folder / "photos").mkdir()
    for row, image in enumerate(_images(cfg, 8)):
        grain = np.random.default_rng(row).integers(12, size=(3000, 4000, 3), dtype=np.uint8)
        cv2.imwrite(str(photos / f"{row}.jpg"), cv2.add(cv2.resize(image, (4000, 3000)), grain))
    film = folder / "film.mp4"
    writer = cv2.VideoWriter(str(film), cv2.VideoWriter.fourcc(*"mp4v"), 25, (1280, 720))
    for image, shift in itertools.product(_images(cfg, 4), range(10)):
        writer.write(np.roll(cv2.resize(image, (1280, 720)), 4 * shift, axis=1))
    writer.release()

    predictor = Predictor(checkpoint, cfg, "cpu")

    def ours(path: Path, pictures: bool) -> None:
        predict_files(
            lambda _: predictor, [path], Output(folder / "ours", pictures=pictures, overwrite=True)
        )

    stock = DetInferencer(copy_config(cfg), checkpoint, "cpu", show_progress=False)
    stock.model = stock_detector(cfg, checkpoint, CPU)

    def theirs(path: Path, pictures: bool) -> None:
        inputs = [frame.pixels for frame in read_frames(path)] if path == film else str(path)
        options = dict(no_save_vis=not pictures, no_save_pred=path == film)  # it needs a file name
        stock(inputs, out_dir=str(folder / "stock"), **options)

    for pictures, (work, path) in itertools.product(
        (True, False), {"8 photos of 12 megapixels": photos, "40 frames of 720p": film}.items()
    ):
        jobs: list[Callable] = [partial(ours, path, pictures), partial(theirs, path, pictures)]
        yield f"{work}, {'with' if pictures else 'no'} pictures", median_seconds(jobs, CPU, 1)


def training(cfg: Config, checkpoint: str, folder: Path) -> Rows:
    def step(name: str, kind: type[Runner]) -> Callable:
        own, source = load_config(name), innermost(cfg.test_dataloader)
        innermost(own.train_dataloader).update({k: source[k] for k in _PLACES if k in source})
        own.train_dataloader.update(batch_size=8, num_workers=0, persistent_workers=False)
        own.update(work_dir=str(folder), val_cfg=None, val_dataloader=None, val_evaluator=None)
        own.update(randomness=dict(seed=0), log_level="ERROR")
        runner = kind.from_cfg(own)
        optimizer = runner.build_optim_wrapper(runner.optim_wrapper)
        batches = iter(runner.train_dataloader)
        return lambda: runner.model.train_step(next(batches), optimizer)

    ours = step("yolo_wlu_mobilenetv2_416", WLURunner)
    theirs = step("mmdet::yolo/yolov3_mobilenetv2_8xb24-ms-416-300e_coco.py", Runner)
    yield "A training step of MobileNetV2, batch 8", median_seconds([ours, theirs], CPU, 7)


class _Replay:
    """Stands in for a network, with its real outputs for a few images."""

    def __init__(self, model: Any) -> None:
        self.extract, self.head = model.extract_feat, model.bbox_head.forward
        self.outputs: list = []
        model.extract_feat, model.bbox_head.forward = lambda images: images, self
        self.calls, self.seconds = itertools.count(), 0.0

    def __call__(self, images: torch.Tensor) -> Any:
        if (call := next(self.calls)) < 50:
            start = time.perf_counter()
            self.outputs.append(self.head(self.extract(images)))
            self.seconds += time.perf_counter() - start
        return self.outputs[call % 50]


def testing(cfg: Config, checkpoint: str, folder: Path, count: int = 5000) -> Rows:
    data = labelled_images(cfg, "test")
    labels = json.loads(Path(data.ann_file).read_bytes())
    images: list[dict] = []
    boxes = []
    for number, image in zip(range(count), itertools.cycle(labels["images"][:50])):
        images.append(dict(image, id=number))
        own = (each for each in labels["annotations"] if each["image_id"] == image["id"])
        boxes += [dict(each, image_id=number) for each in own]
    boxes = [dict(each, id=number) for number, each in enumerate(boxes, 1)]
    for image in images:  # a name of its own, as no image may be listed twice
        source = Path(data.data_prefix["img"], image["file_name"]).resolve()
        image["file_name"] = f"{image['id']}{source.suffix}"
        (folder / image["file_name"]).symlink_to(source)
    file = folder / "labels.json"
    file.write_text(json.dumps(dict(labels, info={}, images=images, annotations=boxes)))

    def seconds(kind: type[Runner], dataset: str, metric: str) -> float:
        own = copy_config(cfg)
        places = dict(data_root=str(folder), ann_file=str(file), data_prefix=dict(img=""))
        own.test_dataloader.dataset.update(places, type=dataset)
        own.test_dataloader.update(batch_size=1, num_workers=0, persistent_workers=False)
        own.update(train_cfg=None, optim_wrapper=None, param_scheduler=None, train_dataloader=None)
        own.update(test_evaluator=dict(type=metric, ann_file=str(file)), custom_hooks=None)
        own.update(work_dir=str(folder), load_from=checkpoint)
        runner = kind.from_cfg(own)
        runner.load_or_resume()
        if kind is Runner:
            runner.model = stock_detector(cfg, checkpoint, CPU)
        replay, start = _Replay(runner.model), time.perf_counter()
        runner.test()
        return time.perf_counter() - start - replay.seconds

    sides = [(WLURunner, "WLUDataset", "WLUCocoMetric"), (Runner, "CocoDataset", "CocoMetric")]
    yield f"Testing {count:,} images, less the network", [seconds(*side) for side in sides]


def main() -> None:
    parts = {each.__name__: each for each in (files, training, testing)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("checkpoint")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    rows: list = []
    for name in args.parts:
        with tempfile.TemporaryDirectory() as folder, quietly():
            cfg = load_config(args.config, dict(log_level="ERROR"))
            rows += parts[name](cfg, args.checkpoint, Path(folder))  # type: ignore[operator]
    print("| Work | s | Stock's s | Ratio |\n|---|---|---|---|")
    for work, (ours, theirs) in rows:
        print(f"| {work} | {ours:.2f} | {theirs:.2f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    main()
