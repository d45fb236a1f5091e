"""The steps of ``wlu upgrade``, in order."""

from functools import partial
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ...core.coverage import Coverage
from ...engine.data import labelled_images, split_off
from ...engine.install import to_channels_last
from ...engine.running import earliest_source, first_batches, run_model
from ...engine.timing import milliseconds_per_image
from ...models.variance_branch import BRANCH_COLUMNS
from ...postprocess.pipeline import with_keys, without_steps_that_need
from ..loading import load_detector, plugin_config, require_free_model, save_model, stock_detector
from .branch import TooFewExamples, collect, fit_branch
from .calibrate import MAX_IMAGES, unseen_images, what_to_expect
from .result import UpgradeResult, before_and_after, cross_fitted, detections_of
from .steps import fit_upgrade


def upgrade(
    cfg: Config,
    checkpoint: str | Path,
    out: Path,
    coverage: Coverage = Coverage(),  # noqa: B008  (it is frozen)
    max_images: int = MAX_IMAGES,
    overwrite: bool = False,
    flip: bool = False,
) -> UpgradeResult:
    """Write ``config.py`` and ``model.pth`` into ``out``. The detector's weights do not change."""
    require_free_model(out, overwrite)
    cfg = plugin_config(cfg)
    if cfg.model.pop("variance_branch", None):
        cfg.model.test_cfg = without_steps_that_need(cfg.model.test_cfg, BRANCH_COLUMNS)
    original = cfg.model.test_cfg.to_dict()
    images, rows, notes = unseen_images(cfg, max_images)
    validation = labelled_images(cfg, "val") if cfg.get("calib_dataloader") else None
    model: Any = load_detector(cfg, checkpoint)
    model.stored_calibration = None  # of an earlier upgrade
    if flip and not model.head_decoder:
        raise ValueError(
            f"--flip needs a head with a decoder, and this {type(model).__name__} has none."
        )
    if model.head_decoder:
        _add_branch(model, cfg, max_images, notes)
    source = earliest_source(model, first_batches(model, cfg, images))

    def run(title: str, dataset: Any, rows: list[int]) -> tuple[Any, Any]:
        """Return the candidates of the detector as it came, and of the one that we make."""
        candidates = partial(run_model, model, cfg, dataset, title, rows, source)
        _use(model, cfg, original)
        plain = candidates()
        _use(model, cfg, start)
        return plain, candidates() if flip else plain

    start = with_keys(original, intervals=dict(vars(coverage)), **dict(flip=True) if flip else {})
    plain, outputs = run("Calibrating", images, rows)
    fitted = fit_upgrade(outputs, start, plain.own_detections(original))
    if validation:
        (rows,) = split_off(len(validation), at_most=2 * max_images)
        plain, outputs = run("Validating", validation, rows)
        after, title = detections_of(outputs, fitted), f"On {len(rows):,} validation images"
    else:
        after = cross_fitted(plain, outputs, original, start)
        title = "Each image upgraded as the other images decide"

    if not fitted.uses_branch:
        model.variance_branch = None
        cfg.model.pop("variance_branch", None)
    _use(model, cfg, fitted.test_cfg, fitted.calibration)
    save_model(model, cfg, images.metainfo["classes"], out)
    notes += [*fitted.notes, what_to_expect(fitted.calibration, coverage, fitted.spread)]
    stock = stock_detector(cfg, checkpoint, model.data_preprocessor.device, original)
    if model.head_decoder:  # the layout that ours has
        to_channels_last(stock)
    times = milliseconds_per_image([stock, model], images)
    description = fitted.calibration.describe(coverage)
    return before_and_after(title, notes, plain, original, after, description, times)


def _use(model: Any, cfg: Config, test_cfg: dict, calibration: Any = None) -> None:
    model.test_cfg = cfg.model.test_cfg = test_cfg
    model.adopt_calibration(calibration, cfg)


def _add_branch(model: Any, cfg: Config, max_images: int, notes: list[str]) -> None:
    """Fit it to the training images. Whether it carries over to others is checked later."""
    try:
        training = labelled_images(cfg, "train")
    except (OSError, ValueError) as error:
        notes.append(f"Variance branch: left out, for want of training images. {error}")
        return
    (rows,) = split_off(len(training), at_most=max_images // 2)  # and as many mirror images
    examples, classes = collect(model, cfg, training, rows), model.head_decoder.head.num_classes
    try:
        model.variance_branch = fit_branch(examples, classes).to(model.data_preprocessor.device)
    except TooFewExamples as error:
        notes.append(f"Variance branch: left out. {error}")
        return
    notes.append(f"Fitted a variance branch on {len(rows):,} of {len(training):,} training images.")
    cfg.model.variance_branch = dict(
        type="VarianceBranch", in_channels=examples.channels, num_classes=classes
    )
