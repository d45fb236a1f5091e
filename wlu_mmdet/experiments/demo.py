"""``wlu demo``: train on generated scenes, and see whether the blurred edges come out uncertain."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_overlaps
from mmengine.fileio import load
from mmengine.runner import find_latest_checkpoint
from PIL import Image

from ..apis.fitting.calibrate import calibrate
from ..apis.loading import load_detector
from ..core.files import digest, require_free, write_text
from ..core.paths import config
from ..engine.configs.files import copy_config, load_config
from ..engine.data import batches, labelled_images
from ..engine.progress import train
from ..engine.running import run_model
from ..report.drawing import draw_detections, grid
from .scenes import CLASSES, write_scenes

_TRAIN_IMAGES, _CALIBRATION_IMAGES, _VAL_IMAGES = 800, 300, 200
_SHOWN_SCORE = 0.3
_STAMP = ".demo.json"


@dataclass
class DemoResult:
    """What the demo measured on scenes that it did not train on."""

    mean_ap: float
    sharp_std: float  # the median predicted for sharp edges, in pixels
    blurred_std: float
    ranked_right: float  # the share of (blurred, sharp) pairs with the blurred edge less certain
    coverage: float  # of the 90% intervals
    picture: Path

    def __str__(self) -> str:
        return (
            f"mAP on unseen scenes: {self.mean_ap:.3f}\n"
            f"Median predicted std: {self.sharp_std:.1f} px on sharp edges, "
            f"{self.blurred_std:.1f} px on blurred ones\n"
            f"A blurred edge is less certain than a sharp one in {self.ranked_right:.1%} of pairs\n"
            f"The 90% intervals cover {self.coverage:.1%} of the labelled edges\n"
            f"Picture: {self.picture}"
        )


def demo(out: Path, overwrite: bool = False) -> DemoResult:
    """Write the scenes, ``config.py``, ``model.pth`` and ``detections.png`` into ``out``."""
    out = out.resolve()
    _require_own(out, overwrite)
    try:
        return _run(out)
    finally:  # also if interrupted
        write_text(out / _STAMP, json.dumps(_digests(out)))


def _run(out: Path) -> DemoResult:
    write_scenes(out / "scenes", "train", _TRAIN_IMAGES, seed=0)
    write_scenes(out / "scenes", "calib", _CALIBRATION_IMAGES, seed=2)
    val_file = write_scenes(out / "scenes", "val", _VAL_IMAGES, seed=1)

    cfg = load_config(config("yolo_wlu_tiny_demo"))
    for split in ("train", "calib", "val", "test"):
        cfg[f"{split}_dataloader"].dataset.data_root = str(val_file.parent)
    cfg.val_evaluator.ann_file = cfg.test_evaluator.ann_file = str(val_file)

    training = copy_config(cfg)
    training.work_dir, training.overwrite = str(out / "training"), True
    training.val_cfg = training.val_dataloader = training.val_evaluator = None
    train(training, "Training")
    calibrate(cfg, Path(find_latest_checkpoint(training.work_dir)), out, overwrite=True)

    cfg = load_config(out / "config.py")
    model: Any
    model, images = load_detector(cfg, out / "model.pth"), labelled_images(cfg, "val")
    outputs = run_model(model, cfg, images, "Testing")
    calibration: Any = model.wlu_plan().steps.calibration
    quality = outputs.interval_quality(model.test_cfg, calibration)
    with torch.no_grad():
        loaded = batches(cfg, images, range(len(images)), "Drawing")
        samples = [sample.cpu() for batch in loaded for sample in model.test_step(batch)]
    for sample in samples:
        sample.pred_instances = sample.pred_instances[sample.pred_instances.scores > _SHOWN_SCORE]

    picture = out / "detections.png"
    _scenes_over_detections(samples[:4]).save(picture)
    sharp, blurred = _stds_by_blur(samples, load(val_file)["annotations"])
    return DemoResult(
        mean_ap=outputs.mean_ap(model.test_cfg),
        sharp_std=sharp.median().item(),
        blurred_std=blurred.median().item(),
        ranked_right=(blurred[:, None] > sharp).float().mean().item(),
        coverage=quality["methods"]["ours"]["coverage"]["all"],
        picture=picture,
    )


def _digests(out: Path) -> dict[str, str]:
    files = [out / name for name in ("config.py", "model.pth", "detections.png")]
    files += [*out.glob("scenes/**/*"), *out.glob("training/*.pth")]
    return {file.relative_to(out).as_posix(): digest(file) for file in files if file.is_file()}


def _require_own(out: Path, overwrite: bool) -> None:
    """Go on only if all that the demo replaces is as a demo left it."""
    stamp = out / _STAMP
    written = json.loads(stamp.read_bytes()) if stamp.exists() else {}
    changed = [name for name, now in _digests(out).items() if written.get(name) != now]
    require_free(*(out / name for name in changed), overwrite=overwrite)


def _scenes_over_detections(samples: list[DetDataSample]) -> Image.Image:
    scenes = [Image.open(sample.img_path) for sample in samples]
    drawn = [
        draw_detections(scene, sample.pred_instances, CLASSES, zoom=2)
        for scene, sample in zip(scenes, samples, strict=True)
    ]
    return grid([[scene.resize(drawn[0].size) for scene in scenes], drawn])


def _stds_by_blur(
    samples: list[DetDataSample], annotations: list[dict]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Split the predicted stds of detected tiles into those of sharp and of blurred edges."""
    stds, blurred = [], []
    for sample in samples:
        tiles = [tile for tile in annotations if tile["image_id"] == sample.img_id]
        boxes = torch.tensor([tile["bbox"] for tile in tiles])
        boxes[:, 2:] += boxes[:, :2]
        ious, nearest = bbox_overlaps(sample.pred_instances.bboxes, boxes).max(dim=1)
        stds.append(sample.pred_instances.edge_stds[ious > 0.5])
        blurred.append(torch.tensor([tile["blurred"] for tile in tiles])[nearest[ious > 0.5]])
    edge_stds, is_blurred = torch.cat(stds), torch.cat(blurred)
    return edge_stds[~is_blurred], edge_stds[is_blurred]
