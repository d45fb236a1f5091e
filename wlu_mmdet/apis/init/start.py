"""The trained detector that ``wlu init --from`` fine-tunes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...models.upgrades import baseline_config
from ...postprocess.pipeline import PostProcessor
from ..loading import load
from ..pretrained import DETR


@dataclass
class Start:
    """A trained detector to fine-tune."""

    checkpoint: str
    detector: Any

    @property
    def parameters(self) -> int:
        """The detector's number of parameters."""
        return sum(parameter.numel() for parameter in self.detector.parameters())

    def model(self, num_classes: int) -> dict[str, Any]:
        """Return the ``model`` config for ``num_classes`` classes, with this plugin's parts."""
        model = _for_classes(baseline_config(self.detector).model.to_dict(), num_classes)
        model.get("data_preprocessor", {}).pop("batch_augments", None)
        _drop_masks(model)
        if self.detector.head_decoder:  # for other heads, `wlu upgrade` tests what helps
            model["test_cfg"]["nms"] = PostProcessor.parse(model["test_cfg"]).with_nms("MNMS").nms
            if model["bbox_head"]["type"] == "YOLOV3Head":
                loss = dict(type="NLLTanhLoss")
                model["bbox_head"].update(type="GaussianYOLOV3Head", loss_xy=loss, loss_wh=loss)
                model["test_cfg"]["rescore"] = dict(type="UncertaintyScore", delta=1e-4)
        return model


def open_start(checkpoint: str, config: str | None) -> Start:
    """Load and return the detector of ``--from``. The checkpoint must match its config."""
    if checkpoint == DETR:
        raise ValueError(f"--from takes a file. `wlu calibrate {DETR} LABELS` writes one.")
    path = checkpoint if "://" in checkpoint else str(Path(checkpoint).resolve())
    return Start(path, load(checkpoint, config, "cpu"))


def _drop_masks(model: dict[str, Any]) -> None:
    """Remove a two-stage detector's mask head, as the labels that we read have only boxes."""
    roi_head = model.get("roi_head") or {}
    if roi_head.get("type") in ("StandardRoIHead", "CascadeRoIHead", "MaskScoringRoIHead"):
        if roi_head["type"] == "MaskScoringRoIHead":
            roi_head["type"] = "StandardRoIHead"
        for key in ("mask_roi_extractor", "mask_head", "mask_iou_head"):
            roi_head.pop(key, None)
    parts = (model, roi_head, model.get("bbox_head") or {})
    if any(part.get(key) for part in parts for key in ("mask_head", "loss_mask", "panoptic_head")):
        raise ValueError(
            "This model cannot train without masks, and only boxes are read. Start from a "
            "detector of boxes, or from Mask R-CNN, whose mask head can be dropped."
        )


def _for_classes(settings: Any, count: int) -> Any:
    """Set every ``num_classes``, and drop pretrained weights that the checkpoint would replace."""
    if isinstance(settings, list):
        return [_for_classes(item, count) for item in settings]
    if not isinstance(settings, dict):
        return settings
    return {
        key: count if key == "num_classes" else _for_classes(value, count)
        for key, value in settings.items()
        if not (key == "init_cfg" and "Pretrained" in str(value))
    }
