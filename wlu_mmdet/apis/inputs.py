"""What ``calibrate``, ``upgrade`` and ``evaluate`` are given: a detector and labelled images."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.calibration.calibrator import Calibrator
from .plugin import register


def is_results_file(model: str | Path) -> bool:
    """Return whether a model argument names a COCO results file, and not a checkpoint."""
    if Path(model).name == "calibration.safetensors":
        raise ValueError(f"{model} is not a model. Give a results file, and this as --calibration.")
    return Path(model).suffix.lower() == ".json"


def refuse_options(what: str, **options: Any) -> None:
    """Raise ``ValueError`` if any of these options was given, as none applies to ``what``."""
    for name, value in options.items():
        if value:
            raise ValueError(f"--{name.replace('_', '-')} does not apply to {what}.")


def load_calibration(path: str | Path) -> Calibrator:
    """Return the calibrator in a file, if it is one for results files."""
    if "labels" not in (calibrator := Calibrator.load(path)).settings:
        raise ValueError(f"{path} is from a checkpoint, and works only inside that detector.")
    return calibrator


@dataclass
class Inputs:
    """The arguments that say what to run on which images; see :func:`wlu_mmdet.calibrate`."""

    model: str | Path
    labels: str | Path | None = None
    config: Any = None
    images: str | Path | None = None
    split: str | None = None
    cfg_options: Mapping[str, Any] | None = None
    device: str | None = None
    engine: str = "auto"
    rename: Mapping[str, str] | None = None
    scenes: str | None = None
    tile: int | None = None

    def __post_init__(self) -> None:
        if is_results_file(self.model):
            if not self.labels:
                raise ValueError(f"{self.model} needs the COCO labels of its images.")
            options = {k: getattr(self, k) for k in ("config", "split", "cfg_options", "device")}
            refuse_options(
                "a results file",
                **options,
                engine=self.engine != "auto",
                map=self.rename,
                tile=self.tile,
            )
            return
        register()
        if not self.labels:
            if self.config is None:
                raise ValueError("Give labels, or a config that names the data.")
            refuse_options(
                "a config's own data", images=self.images, split=self.split, map=self.rename
            )
