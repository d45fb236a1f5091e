"""The public functions. Only the path for a checkpoint imports MMDetection."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...core.calibration.calibrator import Calibrator
from ...core.coverage import Coverage
from ...core.files import require_free
from ...datasets.results import read_results
from ..inputs import Inputs, is_results_file, refuse_options
from .result import CROSS_VALIDATED, SUMMARY, Comparison, FitResult, sample_images

MAX_IMAGES = 3000  # more would not move a quantile that matters
_MAX_DETECTIONS = 200_000  # of a results file, which may have a thousand for each image


def calibrate(
    model: str | Path,
    labels: str | Path | None = None,
    *,
    out: str | Path,
    config: Any = None,
    images: str | Path | None = None,
    split: str | None = None,
    rename: Mapping[str, str] | None = None,
    scenes: str | None = None,
    tile: int | None = None,
    level: float = 0.9,
    joint: bool = False,
    max_images: int = MAX_IMAGES,
    cfg_options: Mapping[str, Any] | None = None,
    device: str | None = None,
    engine: str = "auto",
    overwrite: bool = False,
) -> FitResult:
    """Fit probabilities and intervals to a detector, on labelled images that it was not trained on.

    Args:
        model: A checkpoint, ``detr-resnet-50``, or a COCO results file.
        labels: COCO, Pascal VOC or YOLO labels; for a results file, COCO labels. By default, the
            ``calib_dataloader`` of ``config``, or else its ``val_dataloader``.
        out: The folder for ``config.py`` and ``model.pth``, or for ``calibration.safetensors``;
            and for ``fit.json``.
        config: A config file or ``Config``. By default, the one that the checkpoint carries.
        images: The folder of the labels' images, if they are not found near the labels.
        split: ``train``, ``val`` or ``test``. By default ``val``, or else ``test``.
        rename: For class names in the labels, the model's class that they mean, as ``--map``.
        scenes: ``folder``, or a regular expression whose match in an image's path names its video
            or camera. By default, scenes are found from the names and the content.
        tile: Detect in tiles of this many pixels, now and whenever the result is used. By default,
            ``calibrate`` keeps a model's tiles, and ``upgrade`` tries them on large images.
        level: The coverage of the intervals.
        joint: Make the level hold for all four edges of a box at once.
        max_images: The most images to use. Of more, a fixed random sample is taken.
        cfg_options: Changes to the config, by dotted keys.
        device: By default, a GPU if there is one.
        engine: As for ``Predictor``, except that ``auto`` is ``torch`` for under 100 images.
            ``int8`` quantises the network on these images, and stores it with the calibration.
        overwrite: Replace the files in ``out`` if they exist.

    Returns:
        The written ``files``, the ``calibrator``, and ``notes`` on the fit.
    """
    data = (model, labels, config, images, split)
    inputs = Inputs(*data, cfg_options, device, engine, rename, scenes, tile)
    _require_free_summary(Path(out, SUMMARY), inputs, overwrite)
    options = (Path(out), Coverage(level, joint), max_images, overwrite)
    if is_results_file(model):
        return _fit_results_file(inputs, *options, upgrade=False)
    from .detectors import calibrate_detector

    return calibrate_detector(inputs, *options)


def upgrade(
    model: str | Path,
    labels: str | Path | None = None,
    *,
    out: str | Path,
    flip: bool = False,
    config: Any = None,
    images: str | Path | None = None,
    split: str | None = None,
    rename: Mapping[str, str] | None = None,
    scenes: str | None = None,
    tile: int | None = None,
    level: float = 0.9,
    joint: bool = False,
    max_images: int = MAX_IMAGES,
    cfg_options: Mapping[str, Any] | None = None,
    device: str | None = None,
    engine: str = "auto",
    overwrite: bool = False,
) -> FitResult:
    """Add the post-processing steps that raise a detector's mAP, and then calibrate it.

    The detector's weights do not change. The other arguments are those of :func:`calibrate`.

    Args:
        flip: Also run the mirror image, and fuse the boxes of both.

    Returns:
        As :func:`calibrate`, with a ``comparison`` of mAP before and after, on held-out images.
    """
    data = (model, labels, config, images, split)
    inputs = Inputs(*data, cfg_options, device, engine, rename, scenes, tile)
    _require_free_summary(Path(out, SUMMARY), inputs, overwrite)
    options = (Path(out), Coverage(level, joint), max_images, overwrite)
    if is_results_file(model):
        refuse_options("a results file", flip=flip)
        return _fit_results_file(inputs, *options, upgrade=True)
    from .detectors import upgrade_detector

    return upgrade_detector(inputs, *options, flip)


def _require_free_summary(file: Path, inputs: Inputs, overwrite: bool) -> None:
    if file.resolve() in (Path(each).resolve() for each in (inputs.model, inputs.labels or "")):
        raise ValueError(f"{file} is an input, and would be replaced. Choose another --out.")
    require_free(file, overwrite=overwrite)


def _fit_results_file(
    inputs: Inputs, out: Path, coverage: Coverage, max_images: int, overwrite: bool, upgrade: bool
) -> FitResult:
    require_free(file := out / "calibration.safetensors", overwrite=overwrite)
    results = read_results(inputs.model, str(inputs.labels), scenes=inputs.scenes)
    count, detections = len(results.labelled), len(results.labelled.boxes.scores)
    max_images = min(max_images, max(count * _MAX_DETECTIONS // detections, 100))
    rows, note = sample_images(count, max_images, inputs.labels)
    labelled, fingerprints = results.labelled.subset(rows), results.fingerprints()
    calibrator = Calibrator(coverage.level, coverage.joint, upgrade).fit_labelled(labelled)
    calibrator.settings = dict(labels=results.category_ids, classes=results.classes)
    calibrator.settings["fitted_on"] = [fingerprints[row] for row in rows if fingerprints[row]]
    result = FitResult([file], calibrator, [note, *calibrator.notes])
    if upgrade and calibrator.held_out:
        result.comparison = Comparison.of(
            CROSS_VALIDATED, labelled, calibrator.held_out, calibrator
        )
    calibrator.save(file)
    return result.with_summary()
