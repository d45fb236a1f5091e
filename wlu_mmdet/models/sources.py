"""Where a detector's candidates come from. The earlier they are taken, the more can be added.

==============  ==============================  ===================================
Source          Detectors                       Allows
==============  ==============================  ===================================
``FinalBoxes``  Any                             A learnt score, and intervals
``BeforeNMS``   Two-stage, and dense heads      Also fusion
``Decoded``     Heads that have a ``Decoder``   Also flip and export
==============  ==============================  ===================================
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from mmdet.models import DetectionTransformer
from mmdet.structures import SampleList
from mmengine.structures import InstanceData
from torch import Tensor, nn

from ..core.table import BoxTable, ImageSizes
from ..postprocess.instances import from_instances, to_instances
from ..postprocess.pipeline import PostProcessor
from .decoders import Decoder


class Batch(NamedTuple):
    """The input of a detector's ``predict``, with the geometry of its images."""

    inputs: Tensor
    samples: SampleList
    sizes: ImageSizes
    rescale: bool = True

    @classmethod
    def of(cls, inputs: Tensor, data_samples: SampleList, rescale: bool = True) -> "Batch":
        """Return the batch for the output of a data preprocessor."""
        metas = [{"img_shape": inputs.shape[2:], **sample.metainfo} for sample in data_samples]
        return cls(inputs, data_samples, ImageSizes.of(metas, rescale, inputs.device), rescale)


class Source:
    """Base class. A subclass gives ``candidates``, and the post-processor's ``skip``."""

    skip: frozenset[str]

    def candidates(self, detector: Any, batch: Batch, post: PostProcessor) -> BoxTable:
        """Run the detector, and return the boxes that ``post`` takes."""
        raise NotImplementedError

    def detect(self, detector: Any, batch: Batch, post: PostProcessor) -> BoxTable:
        """Run the detector and ``post``, and return the detections."""
        return post(self.candidates(detector, batch, post), batch.sizes)


class FinalBoxes(Source):
    """The result of the detector's own ``predict``. DETR has no NMS, so its boxes can be fused."""

    def __init__(self, detector: nn.Module) -> None:
        done = {"rescale", "rescore", "min_bbox_size", "nms_pre", "max_per_img", "clip"}
        self.skip = frozenset(
            done if isinstance(detector, DetectionTransformer) else {*done, "nms"}
        )

    def candidates(self, detector: Any, batch: Batch, post: PostProcessor) -> BoxTable:
        samples = detector.configured(post).stock_predict(batch)
        return _table([sample.pred_instances for sample in samples])


class NoBoxesBeforeNMS(ValueError):
    """A head cannot return its boxes without its own NMS."""


class _Captured(Exception):
    """Ends a detector's ``predict`` early, and carries its candidates."""


class BeforeNMS(Source):
    """The detector's own ``predict``, with the post-processor in the place of its box head's NMS.

    What follows in the detector, such as a mask head, gets the post-processed boxes.
    """

    skip = frozenset({"nms_pre", "clip"})

    @staticmethod
    def stage(detector: nn.Module) -> tuple[str, str] | None:
        """Return the names of the head that suppresses the final boxes, and of its method."""
        for name, method in (("roi_head", "predict_bbox"), ("bbox_head", "predict")):
            head = getattr(detector, name, None)
            if hasattr(head, method) and not isinstance(detector, DetectionTransformer):
                return name, method
        return None

    def candidates(self, detector: Any, batch: Batch, post: PostProcessor) -> BoxTable:
        def capture(candidates: BoxTable) -> BoxTable:
            raise _Captured(candidates)

        try:
            self._predict(detector, batch, capture)
        except _Captured as captured:
            return captured.args[0]
        raise NoBoxesBeforeNMS("This detector does not call its head to suppress boxes.")

    def detect(self, detector: Any, batch: Batch, post: PostProcessor) -> BoxTable:
        samples = self._predict(detector, batch, lambda boxes: post(boxes, batch.sizes))
        return _table([sample.pred_instances for sample in samples])

    def _predict(self, detector: Any, batch: Batch, select: Callable[..., BoxTable]) -> SampleList:
        # Without `nms`, mmcv's `batched_nms` keeps every box.
        detector = detector.with_test_cfg(nms=None, max_per_img=2**31, min_bbox_size=-1)
        name, method = self.stage(detector) or ("", "")
        stock = getattr(head := getattr(detector, name), method)

        def suppress(*args: Any, **kwargs: Any) -> list[InstanceData]:
            call = inspect.signature(stock).bind(*args, **kwargs)
            rescale, call.arguments["rescale"] = call.arguments.get("rescale"), False
            try:
                candidates = _table(stock(*call.args, **call.kwargs))
            except (AssertionError, AttributeError, KeyError, TypeError, ValueError) as error:
                raise NoBoxesBeforeNMS(f"{type(head).__name__} fails without its NMS.") from error
            chosen = select(candidates)
            if not rescale:  # a mask head wants input pixels, and rescales the boxes itself
                chosen.bboxes = chosen.bboxes * batch.sizes.scales[chosen.images]
            names = [*chosen.columns().keys() - {"images"}]
            return to_instances(chosen, len(batch.samples), names)

        setattr(head, method, suppress)  # on the copy that `with_test_cfg` made
        return detector.stock_predict(batch)


@dataclass
class Decoded(Source):
    """The head's output maps, decoded for the whole batch at once."""

    decoder: Decoder
    branch: nn.Module | None = (
        None  # the VarianceBranch of a model that an earlier release upgraded
    )

    def __post_init__(self) -> None:
        self.skip = self.decoder.skip

    def candidates(self, detector: Any, batch: Batch, post: PostProcessor) -> BoxTable:
        def run(inputs: Tensor) -> BoxTable:
            features = detector.extract_feat(inputs)
            return self.decode(features, detector.bbox_head(features), batch.sizes, post)

        if not post.flip:
            return run(batch.inputs)
        widths = (batch.sizes.limits * batch.sizes.scales)[:, 0].round()
        columns = torch.arange(batch.inputs.size(3), device=widths.device)
        opposite = widths.long()[:, None] - 1 - columns
        columns = torch.where(opposite >= 0, opposite, columns)  # the padding stays where it is
        mirror = batch.inputs.gather(3, columns[:, None, None].expand_as(batch.inputs))
        return BoxTable.cat([run(batch.inputs), run(mirror).mirrored(widths)])

    def decode(
        self, features: Any, outputs: tuple, sizes: ImageSizes, post: PostProcessor
    ) -> BoxTable:
        """Return the candidates, given the head's input ``features`` and its ``outputs``."""
        candidates = self.decoder.candidates(outputs, sizes, post)
        if self.branch:
            candidates = self.branch(features, candidates, sizes.limits * sizes.scales)
        return candidates


def _table(batch: list[InstanceData]) -> BoxTable:
    if not all("bboxes" in each and "scores" in each and "labels" in each for each in batch):
        raise ValueError("This model does not return boxes with scores and labels.")
    table = from_instances(batch)
    boxes, scores = table.bboxes.reshape(-1, 4).float(), table.scores.float()
    return table.replace(bboxes=boxes, scores=scores, labels=table.labels.to(torch.long))
