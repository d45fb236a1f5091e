"""``wlu demo``: train on generated scenes, and check that blurred edges get a larger std."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from mmengine.runner import find_latest_checkpoint
from PIL import Image

from ..apis.fitting import calibrate
from ..apis.loading import load
from ..core.files import digest, require_free, write_text
from ..core.labelled import LabelledBoxes
from ..core.paths import config
from ..core.quality import interval_quality
from ..core.table import BoxTable
from ..engine.configs.files import copy_config, load_config
from ..engine.data import labelled_images
from ..engine.inference import Network
from ..engine.progress import train
from ..engine.running import run_on_dataset
from ..report.drawing import draw_detections, grid
from .scenes import CLASSES, write_scenes

_TRAIN_IMAGES, _CALIBRATION_IMAGES, _VAL_IMAGES = 800, 300, 200
_SHOWN_SCORE = 0.3
_DIGESTS_FILE = ".demo.json"


@dataclass
class DemoResult:
    """The demo's results on the validation scenes."""

    mean_ap: float
    sharp_std: float  # the median predicted std of sharp edges, in pixels
    blurred_std: float
    ranked_right: float  # the share of (blurred, sharp) pairs where blurred has the larger std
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
    """Return the demo's results, after writing its scenes, model and picture into ``out``."""
    out = out.resolve()
    _require_only_demo_files(out, overwrite)
    try:
        return _run(out)
    finally:  # also if interrupted
        write_text(out / _DIGESTS_FILE, json.dumps(_digests(out)))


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
    calibrate(find_latest_checkpoint(training.work_dir), config=cfg, out=out, overwrite=True)

    model = load(out / "model.pth", out / "config.py")
    images, plan = labelled_images(model.cfg, "val"), model.wlu_plan()
    detections = plan.finish(run_on_dataset(Network(model), images, "Testing"))
    quality = interval_quality(detections.match([0.5]), plan.calibrator.describe())
    shown = detections.boxes[detections.boxes.scores > _SHOWN_SCORE]

    picture = out / "detections.png"
    paths = [images.get_data_info(row)["img_path"] for row in range(4)]
    _scenes_over_detections(paths, shown).save(picture)
    sharp, blurred = _stds_by_blur(detections.with_boxes(shown), val_file)
    return DemoResult(
        mean_ap=detections.mean_ap(),
        sharp_std=float(np.median(sharp)),
        blurred_std=float(np.median(blurred)),
        ranked_right=float((blurred[:, None] > sharp).mean()),
        coverage=quality["methods"]["ours"]["coverage"]["all"],
        picture=picture,
    )


def _digests(out: Path) -> dict[str, str]:
    files = [out / name for name in ("config.py", "model.pth", "detections.png")]
    files += [*out.glob("scenes/**/*"), *out.glob("training/*.pth")]
    return {file.relative_to(out).as_posix(): digest(file) for file in files if file.is_file()}


def _require_only_demo_files(out: Path, overwrite: bool) -> None:
    """Raise ``FileExistsError`` if the demo would replace a file that no earlier demo wrote."""
    stamp = out / _DIGESTS_FILE
    written = json.loads(stamp.read_bytes()) if stamp.exists() else {}
    changed = [name for name, now in _digests(out).items() if written.get(name) != now]
    require_free(*(out / name for name in changed), overwrite=overwrite)


def _scenes_over_detections(paths: list[str], detections: BoxTable) -> Image.Image:
    scenes = list(map(Image.open, paths))
    drawn = [
        draw_detections(scene, detections[detections.images == row], CLASSES, zoom=2)
        for row, scene in enumerate(scenes)
    ]
    return grid([[scene.resize(drawn[0].size) for scene in scenes], drawn])


def _stds_by_blur(detections: LabelledBoxes, labels: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the predicted stds of the true positives' sharp edges, and of their blurred edges."""
    blurred = np.array([tile["blurred"] for tile in json.loads(labels.read_bytes())["annotations"]])
    matches = detections.match([0.5])
    is_true = matches.matched[0] >= 0
    stds, is_blurred = matches.detections.edge_stds[is_true], blurred[matches.matched[0, is_true]]
    return stds[~is_blurred], stds[is_blurred]
