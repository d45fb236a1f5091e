"""How a detector predicts: the source of its candidates, the post-processor and the calibrator."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mmdet.structures import SampleList

from ..core.calibration.calibrator import Calibrator
from ..core.labelled import LabelledBoxes
from ..core.table import BoxTable, ImageSizes, first_of_each, missing_column
from ..postprocess.instances import to_instances
from ..postprocess.nms import ops_device
from ..postprocess.pipeline import PostProcessor
from .sources import Batch, BeforeNMS, Decoded, FinalBoxes, Source
from .variance_branch import BRANCH_COLUMNS


@dataclass(frozen=True)
class Plan:
    """image -> network -> ``source`` -> ``post`` -> ``calibrator`` -> the best ``max_per_img``."""

    source: Source
    post: PostProcessor
    calibrator: Calibrator | None = None
    max_per_img: int = -1  # applied last, so that it changes nothing that the calibrator sees

    @classmethod
    def of(cls, detector: Any, post: PostProcessor, source: Source | None = None) -> "Plan":
        """Return a plan without a calibrator.

        Args:
            source: By default ``Decoded`` if the head has a decoder, and else ``FinalBoxes``. That
                becomes ``BeforeNMS`` if ``post`` fuses boxes that the detector has suppressed.

        Raises:
            ValueError: If the detector does not give what ``post`` needs.
        """
        decoder = detector.head_decoder
        if post.flip and not decoder:
            raise ValueError(
                f"flip needs a head with a decoder. This {type(detector).__name__} has none."
            )
        source = source or (Decoded(decoder) if decoder else FinalBoxes(detector))
        columns = decoder.columns if decoder else frozenset()
        if isinstance(source, Decoded):
            columns |= BRANCH_COLUMNS if source.branch else set()
        elif hasattr(getattr(detector, "bbox_head", None), "convs_variance"):
            return cls(source, post.replace(skip=source.skip))  # a Gaussian head applies `post`
        elif post.fuses and "nms" in source.skip:
            if not BeforeNMS.stage(detector):
                raise ValueError("This detector gives no boxes before NMS, so none can be fused.")
            source = BeforeNMS()
        skip = source.skip | ({"nms"} if type(source) is FinalBoxes and not post.fuses else set())
        # A `rescore` that this source would skip is an error too, not a step without effect.
        if missing := post.replace(skip=skip - {"rescore"}).needs - columns:
            raise missing_column(min(missing))
        return cls(source, post.replace(skip=skip))

    def clipped(self) -> "Plan":
        """Return the source and ``post`` alone, with boxes clipped as a calibrator needs them."""
        return Plan(self.source, self.post.replace(skip=self.post.skip - {"clip"}))

    def predict(self, detector: Any, batch: Batch) -> SampleList:
        """Return the batch's samples with ``pred_instances``, as a detector's ``predict`` does."""
        # MMDetection's own code runs if the plugin adds nothing, and mmcv has ops for the device.
        has_ops = ops_device(batch.inputs.device) == batch.inputs.device
        is_stock = self.post.is_stock and not (self.calibrator or detector.mends_yolov3)
        if is_stock and (has_ops or not detector.head_decoder):
            return detector.configured(self.post).stock_predict(batch)
        by_image = to_instances(self.detect(detector, batch), len(batch.samples))
        for sample, instances in zip(batch.samples, by_image, strict=True):
            sample.pred_instances = instances
            if self.calibrator:
                sample.set_metainfo(dict(intervals=self._description))
        return batch.samples

    def detect(self, detector: Any, batch: Batch) -> BoxTable:
        """Run the detector on a batch, and return its detections as one table."""
        return self.annotate(self.source.detect(detector, batch, self.post), batch.sizes)

    def finish(self, candidates: LabelledBoxes) -> LabelledBoxes:
        """Turn the stored candidates of a dataset into detections, without running the detector."""
        chunks = self.post(candidates.boxes, candidates.sizes).chunks()
        annotated = [self.annotate(chunk, candidates.sizes) for chunk in chunks]
        return candidates.with_boxes(BoxTable.cat(annotated))

    def on_whole_images(self, candidates: LabelledBoxes) -> LabelledBoxes:
        """Like :meth:`finish`, but if the images are tiles, also merge them."""
        detections = self.finish(candidates)
        if (merged := detections.untiled()) is detections or not self.calibrator:
            return merged
        return merged.with_boxes(self.calibrator.after_merging(merged.boxes, merged.sizes))

    def annotate(self, detections: BoxTable, sizes: ImageSizes) -> BoxTable:
        """Apply the steps that follow the post-processor."""
        if self.calibrator:
            detections = self.calibrator.annotate(detections, sizes)
        if self.max_per_img < 0:
            return detections
        return detections[first_of_each(detections.images, detections.indices(), self.max_per_img)]

    @cached_property
    def _description(self) -> dict[str, Any] | None:
        return self.calibrator and self.calibrator.describe()  # type: ignore[return-value]
