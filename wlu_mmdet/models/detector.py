"""The detector that brings our post-processing to a stock head."""

from typing import Any

from mmdet.models import SingleStageDetector, YOLOV3Head
from mmdet.models.utils import unpack_gt_instances
from mmdet.registry import MODELS
from mmdet.structures import SampleList
from torch import Tensor

from ..postprocess import Fields, Frames, PostProcessor, by_image
from ..postprocess.fields import require_fields
from .yolo.decode import yolo_candidates
from .yolo.gaussian_head import GaussianYOLOV3Head
from .yolo.loss import yolo_losses
from .yolo.targets import require_stock_parts
from .yolo.untrained import watch_loading


@MODELS.register_module()
class WLUDetector(SingleStageDetector):
    """A replacement for the ``YOLOV3`` detector that lets the stock head use ``MNMS``.

    Its arguments and checkpoint keys are the stock detector's. The head goes through the same
    targets, decoding and post-processing as ``GaussianYOLOV3Head``, which it also accepts.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if isinstance(self.bbox_head, GaussianYOLOV3Head):
            return
        # Not a subclass either: its own loss and decoding would be passed over in silence.
        if type(self.bbox_head) is not YOLOV3Head:
            raise TypeError(
                "WLUDetector supports YOLOV3Head and GaussianYOLOV3Head, "
                f"not {type(self.bbox_head).__name__}."
            )
        require_fields(PostProcessor(self.test_cfg or {}).needs, present=())
        require_stock_parts(self.bbox_head)
        watch_loading(self.bbox_head)

    def loss(self, batch_inputs: Tensor, batch_data_samples: SampleList) -> dict:
        if isinstance(self.bbox_head, GaussianYOLOV3Head):
            return super().loss(batch_inputs, batch_data_samples)
        (pred_maps,) = self._forward(batch_inputs)
        objects, ignored, _ = unpack_gt_instances(batch_data_samples)
        return yolo_losses(self.bbox_head, pred_maps, None, objects, ignored)

    def predict(
        self, batch_inputs: Tensor, batch_data_samples: SampleList, rescale: bool = True
    ) -> SampleList:
        metas = [sample.metainfo for sample in batch_data_samples]
        frames = Frames.of(metas, rescale, batch_inputs.device)
        found = PostProcessor(self.test_cfg)(self.candidates(batch_inputs), frames)
        return self.add_pred_to_datasample(batch_data_samples, by_image(found, len(metas)))

    def candidates(self, batch_inputs: Tensor) -> Fields:
        """Run the network, and decode the boxes that post-processing starts from."""
        pred_maps, *variance_maps = self._forward(batch_inputs)
        variances = variance_maps[0] if variance_maps else None
        return yolo_candidates(self.bbox_head, pred_maps, variances, self.test_cfg)
