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
    name: str
    config_name: str
    tuned: bool = True  # whether the weight of its box loss is chosen on the tuning split
    rival: bool = False  # an earlier method, with a loss of its own

    @cached_property
    def _model(self) -> ConfigDict:
        return Config.fromfile(config(self.config_name)).model

    @property
    def head(self) -> dict[str, Any]:
        """The keys of ``bbox_head`` that make the method."""
        keys = ("type", "loss_xy", "loss_wh", "weigh_by_size", "scale_gradient")
        return {key: value for key, value in self._model.bbox_head.to_dict().items() if key in keys}

    def post(self, own: PostProcessor) -> PostProcessor:
        """Return the method's rescoring and suppression, with the thresholds of ``own``."""
        method = self._model.test_cfg.to_dict()
        nms = {
            **method["nms"],
            "iou_threshold": (own.nms or dict(iou_threshold=0.7)).get("iou_threshold", 0.45),
        }
        return own.replace(rescore=method.get("rescore"), nms=nms, correct_edges=False)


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

# For a given checkpoint. Rows that need uncertainty which it does not predict are left out.
POST_PROCESSING_ROWS = (
    Row("NMS", "yolov3_d53_416"),
    Row("Soft-NMS", "yolov3_d53_416_soft_nms"),
    Row("M-NMS", "yolov3_d53_416_mnms"),
    Row("Gaussian YOLOv3's score + NMS", "gaussian_yolov3_d53_416"),
    Row("Variance voting", "softer_nms_d53_416"),
    Row("Score + NMS", "yolo_wlu_d53_416_loss_score"),
    Row("Score + M-NMS", "yolo_wlu_d53_416"),
)
