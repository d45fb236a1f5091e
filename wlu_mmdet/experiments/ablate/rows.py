"""The rows of an ablation. Each takes its method from a shipped config."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mmengine.config import Config, ConfigDict

from ...core.paths import config
from ...postprocess.pipeline import PostProcessor

BASELINE, TUNED_BASELINE, PAPER = "YOLOv3", "YOLOv3, tuned weight", "YOLO-wLU"


@dataclass
class Row:
    """One method in the ablation. The shipped config ``config_name`` defines it."""

    name: str
    config_name: str
    tuned: bool = True  # whether the weight of its box loss is chosen on the tuning split
    rival: bool = False  # an earlier published method with a different loss

    @cached_property
    def _model(self) -> ConfigDict:
        return Config.fromfile(config(self.config_name)).model

    @property
    def head(self) -> dict[str, Any]:
        """The settings of ``bbox_head`` that define the method."""
        keys = ("type", "loss_xy", "loss_wh", "weigh_by_size", "scale_gradient")
        return {key: value for key, value in self._model.bbox_head.to_dict().items() if key in keys}

    def post(self, base: PostProcessor) -> PostProcessor:
        """Return the method's rescoring and suppression, with the thresholds of ``base``."""
        method = self._model.test_cfg.to_dict()
        nms = {
            **method["nms"],
            "iou_threshold": (base.nms or dict(iou_threshold=0.7)).get("iou_threshold", 0.45),
        }
        return base.replace(rescore=method.get("rescore"), nms=nms, correct_edges=False)


TRAINED_ROWS = (
    Row(BASELINE, "yolov3_d53_416", tuned=False),
    Row("YOLOv3 + Soft-NMS", "yolov3_d53_416_soft_nms", tuned=False),
    Row("YOLOv3 + M-NMS", "yolov3_d53_416_mnms", tuned=False),
    Row(TUNED_BASELINE, "yolov3_d53_416"),
    Row("YOLOv3, tuned weight + M-NMS", "yolov3_d53_416_mnms"),
    Row("Gaussian YOLOv3", "gaussian_yolov3_d53_416", rival=True),
    Row("Softer-NMS", "softer_nms_d53_416", rival=True),
    Row("NLL-Tanh", "yolo_wlu_d53_416_loss", tuned=False),
    Row("NLL-Tanh + score", "yolo_wlu_d53_416_loss_score", tuned=False),
    Row("NLL-Tanh + M-NMS", "yolo_wlu_d53_416_loss_mnms", tuned=False),
    Row(PAPER, "yolo_wlu_d53_416", tuned=False),
)

# The rows for a given checkpoint. A row is left out if it needs an output that the model lacks.
POST_PROCESSING_ROWS = (
    Row("NMS", "yolov3_d53_416"),
    Row("Soft-NMS", "yolov3_d53_416_soft_nms"),
    Row("M-NMS", "yolov3_d53_416_mnms"),
    Row("Gaussian YOLOv3's score + NMS", "gaussian_yolov3_d53_416"),
    Row("Variance voting", "softer_nms_d53_416"),
    Row("Score + NMS", "yolo_wlu_d53_416_loss_score"),
    Row("Score + M-NMS", "yolo_wlu_d53_416"),
)
