"""The trained detector that ``wlu init --from`` fine-tunes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine.config import Config

from ...models.detector import BRANCH_FIELDS
from ...postprocess.pipeline import without_steps_that_need
from ..common.configs import load_config
from ..common.models import build_detector, plugin_config, read_checkpoint
from ..common.stored_config import stored_config


@dataclass
class Start:
    checkpoint: str
    cfg: Config

    def model(self, num_classes: int) -> dict[str, Any]:
        """Return the settings of this detector for other classes, with what we add to its kind."""
        model = _for_classes(self.cfg.model.to_dict(), num_classes)
        model.pop("variance_branch", None)  # training would outdate it
        model.get("data_preprocessor", {}).pop("batch_augments", None)
        test_cfg = without_steps_that_need(model["test_cfg"], BRANCH_FIELDS)
        test_cfg.pop("intervals", None)
        test_cfg["nms"] = dict(type="MNMS", iou_threshold=test_cfg["nms"]["iou_threshold"])
        if model["bbox_head"]["type"] == "YOLOV3Head":
            loss = dict(type="NLLTanhLoss")
            model["bbox_head"].update(type="GaussianYOLOV3Head", loss_xy=loss, loss_wh=loss)
            test_cfg["rescore"] = dict(type="UncertaintyScore", delta=1e-4)
        return dict(model, test_cfg=test_cfg)


def open_start(checkpoint: str, config: str | None) -> Start:
    """Raise ``ValueError`` unless the checkpoint fills the model of its config."""
    stored = read_checkpoint(checkpoint)
    cfg = plugin_config(load_config(config) if config else stored_config(stored))
    build_detector(cfg, stored, "cpu")
    return Start(checkpoint if "://" in checkpoint else str(Path(checkpoint).resolve()), cfg)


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
