"""``wlu calibrate``: give a model intervals with a stated coverage."""

from dataclasses import dataclass
from pathlib import Path

from mmengine.config import Config

from ..postprocess.intervals import Coverage
from .common.conformal import fit_calibration
from .common.datasets import labelled_images, require_unseen, split_off
from .common.models import load_detector, plugin_config, require_free_model, save_model
from .common.outputs import DELTAS, run_model

MAX_IMAGES = 3000  # more would not move a quantile that matters


@dataclass
class CalibrationResult:
    ann_file: str
    images: int
    available: int
    boxes: int
    delta: float | None
    on_validation_data: bool

    def __str__(self) -> str:
        sample = f"a sample of {self.images} of the " if self.images < self.available else "the "
        chosen = f"Chose delta = {self.delta:g}.\n" if self.delta else ""
        text = (
            f"Used {sample}{self.available} images of {self.ann_file}.\n{chosen}"
            f"The intervals rest on {self.boxes} matched boxes. They hold for detections that "
            "match an object, on data like these."
        )
        if self.on_validation_data:
            text += (
                "\nThese are the validation images, so check the coverage on others: here it holds "
                "by construction."
            )
        return text


def calibrate(
    cfg: Config,
    checkpoint: Path,
    out: Path,
    coverage: Coverage = Coverage(),  # noqa: B008  (it is frozen)
    overwrite: bool = False,
) -> CalibrationResult:
    """Write ``config.py`` and ``model.pth`` into ``out``.

    The images are ``calib_dataloader``'s, or else ``val_dataloader``'s. A third of them picks
    delta and the intervals' shape, and the rest sets their width.
    """
    require_free_model(out, overwrite)
    cfg = plugin_config(cfg)
    test_cfg = cfg.model.test_cfg
    test_cfg.intervals = dict(vars(coverage))
    split = "calib" if cfg.get("calib_dataloader") else "val"
    images = labelled_images(cfg, split)
    require_unseen(cfg, images)
    model = load_detector(cfg, checkpoint)
    if model.variance_branch and not model.has_fitted_branch():
        raise ValueError("Training outdated this model's variance branch. Run `wlu upgrade`.")
    parts = split_off(len(images), 1 / 3, at_most=MAX_IMAGES)
    tuning, held_out = (run_model(model, cfg, images, "Calibrating", rows) for rows in parts)

    delta = None
    if (test_cfg.get("rescore") or {}).get("type") == "UncertaintyScore":
        # mAP is blind to a delta that sinks every score, but users' thresholds are not. So it
        # may halve the scores of a tenth of the likely objects at most.
        products = tuning.likely_objects(test_cfg)["variances"].prod(dim=1)
        deltas = [delta for delta in DELTAS[::-1] if (products > delta).sum() <= len(products) / 10]
        # The mildest comes first, and so wins ties.
        options = [dict(test_cfg.rescore, delta=delta) for delta in deltas or [1.0]]
        test_cfg.rescore = max(options, key=lambda r: tuning.mean_ap({**test_cfg, "rescore": r}))
        delta = test_cfg.rescore["delta"]
    model.test_cfg = test_cfg
    calibration = fit_calibration(tuning, held_out, test_cfg)
    model.certify(calibration, cfg)
    save_model(model, cfg, images.metainfo["classes"], out)
    counts = (len(tuning) + len(held_out), len(images), len(calibration.errors))
    return CalibrationResult(images.ann_file, *counts, delta, on_validation_data=split == "val")
