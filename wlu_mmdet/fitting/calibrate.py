"""``wlu calibrate``: give a model intervals with a stated coverage."""

from dataclasses import dataclass
from pathlib import Path

from mmengine.config import Config

from ..calibration.fit import fit_calibration
from ..data.loading import labelled_images, require_unseen, split_off
from ..models.storage import load_detector, plugin_config, require_free_model, save_model
from ..postprocess.coverage import Coverage
from ..postprocess.keys import flattened
from ..postprocess.pipeline import with_keys
from ..postprocess.rescore import DELTAS
from .outputs import earliest_source, first_batches, run_model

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
    test_cfg = with_keys(cfg.model.test_cfg, intervals=dict(vars(coverage)))
    split = "calib" if cfg.get("calib_dataloader") else "val"
    images = labelled_images(cfg, split)
    require_unseen(cfg, images)
    model = load_detector(cfg, checkpoint)
    if model.variance_branch and not model.fitted_branch():
        raise ValueError("Training outdated this model's variance branch. Run `wlu upgrade`.")
    parts = split_off(len(images), 1 / 3, at_most=MAX_IMAGES)
    source = earliest_source(model, first_batches(model, cfg, images))
    tuning, held_out = (
        run_model(model, cfg, images, "Calibrating", rows, source) for rows in parts
    )

    delta = None
    if (rescore := flattened(test_cfg).get("rescore")) and rescore["type"] == "UncertaintyScore":
        # mAP is blind to a delta that sinks every score, but users' thresholds are not. So it
        # may halve the scores of a tenth of the likely objects at most.
        products = tuning.likely_objects(test_cfg).require("variances").prod(dim=1)
        deltas = [delta for delta in DELTAS[::-1] if (products > delta).sum() <= len(products) / 10]
        options = {d: with_keys(test_cfg, rescore=dict(rescore, delta=d)) for d in deltas or [1.0]}
        delta = max(options, key=lambda d: tuning.mean_ap(options[d]))  # the mildest wins ties
        test_cfg = options[delta]
    calibration = fit_calibration(tuning.matched(test_cfg), held_out.matched(test_cfg), coverage)
    cfg.model.test_cfg = test_cfg
    model.adopt_calibration(calibration, cfg)
    save_model(model, cfg, images.metainfo["classes"], out)
    counts = (len(tuning) + len(held_out), len(images), len(calibration.errors))
    return CalibrationResult(images.ann_file, *counts, delta, on_validation_data=split == "val")
