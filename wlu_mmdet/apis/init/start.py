"""The trained detector that ``wlu init --from`` fine-tunes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ...engine.configs.files import load_config
from ...engine.configs.stored import stored_config
from ...models.variance_branch import BRANCH_COLUMNS
from ...postprocess.keys import box_section
from ...postprocess.pipeline import fusing, with_keys, without_steps_that_need
from ..loading import build_detector, plugin_config, read_checkpoint
from ..pretrained import DETR


@dataclass
class Start:
    checkpoint: str
    cfg: Config
    decoded: bool  # whether we have a decoder for its head
    parameters: int

    def model(self, num_classes: int) -> dict[str, Any]:
        """Return the settings of this detector for other classes, with what we add to its kind."""
        model = _for_classes(self.cfg.model.to_dict(), num_classes)
        model.pop("variance_branch", None)  # training would outdate it
        model.get("data_preprocessor", {}).pop("batch_augments", None)
        test_cfg = without_steps_that_need(model["test_cfg"], BRANCH_COLUMNS)
        box_section(test_cfg).pop("intervals", None)
        if self.decoded:  # `wlu upgrade` finds out for the others
            test_cfg = with_keys(test_cfg, nms=fusing(test_cfg))
        if self.decoded and model["bbox_head"]["type"] == "YOLOV3Head":
            loss = dict(type="NLLTanhLoss")
            model["bbox_head"].update(type="GaussianYOLOV3Head", loss_xy=loss, loss_wh=loss)
            test_cfg["rescore"] = dict(type="UncertaintyScore", delta=1e-4)
        return dict(model, test_cfg=test_cfg)


def open_start(checkpoint: str, config: str | None) -> Start:
    """Raise an error unless the checkpoint fills the model of its config."""
    if checkpoint == DETR:
        raise ValueError(f"--from takes a file. `wlu calibrate {DETR} LABELS` writes one.")
    stored = read_checkpoint(checkpoint)
    cfg = plugin_config(load_config(config) if config else stored_config(stored))
    path = checkpoint if "://" in checkpoint else str(Path(checkpoint).resolve())
    model = build_detector(cfg, stored, "cpu")
    return Start(path, cfg, bool(model.head_decoder), sum(p.numel() for p in model.parameters()))


def _for_classes(settings: Any, count: int) -> Any:
    """Set every ``num_classes``, and download no weights that the checkpoint would replace."""
    if isinstance(settings, list):
        return [_for_classes(item, count) for item in settings]
    if not isinstance(settings, dict):
        return settings
    return {
        key: count if key == "num_classes" else _for_classes(value, count)
        for key, value in settings.items()
        if not (key == "init_cfg" and "Pretrained" in str(value))
    }
