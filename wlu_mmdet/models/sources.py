"""Where a detector's boxes come from. The earlier we get them, the more we can add.

=====================  ==============================  ===================================
Source                 Detectors                       Allows
=====================  ==============================  ===================================
``FinalBoxes``         Any                             Intervals
``BeforeSuppression``  Two-stage, and dense heads      Also fusion
``Decoded``            Heads that have a ``Decoder``   Also flip, the variance branch, export
=====================  ==============================  ===================================
"""

import copy
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from mmdet.models import DetectionTransformer
from mmdet.structures import SampleList
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor, nn

from ..postprocess import BoxTable, ImageSizes, PostProcessor
from ..postprocess.keys import box_section
from .decoders import Decoder


class Batch(NamedTuple):
    """What a detector predicts on."""

    inputs: Tensor
    samples: SampleList
    sizes: ImageSizes
    rescale: bool = True

    @classmethod
    def of(cls, inputs: Tensor, samples: SampleList, rescale: bool = True) -> "Batch":
        metas = [{"img_shape": inputs.shape[2:], **sample.metainfo} for sample in samples]
        return cls(inputs, samples, ImageSizes.of(metas, rescale, inputs.device), rescale)


class Source:
    """Subclasses give ``candidates``, for a ``PostProcessor`` that leaves out ``skip``."""

    skip: frozenset[str]

    def candidates(self, detector: Any, batch: Batch, steps: PostProcessor) -> BoxTable:
        raise NotImplementedError

    def detect(self, detector: Any, batch: Batch, steps: PostProcessor) -> BoxTable:
        return steps(self.candidates(detector, batch, steps), batch.sizes)


class Plan(NamedTuple):
    """How a detector predicts, and the settings that this follows from."""

    source: Source
    steps: PostProcessor
    settings: Any = None

    def unsuppressed(self, detector: Any, batch: Batch) -> list[InstanceData]:
        """Return each image's boxes as they enter our suppression, or else its final ones."""
        boxes = self.source.candidates(detector, batch, self.steps)
        boxes = self.steps.select(boxes, batch.sizes, with_nms=False)
        return boxes.replace(others=()).to_instances(len(batch.samples))


class FinalBoxes(Source):
    """The detector's own ``predict``, whatever that does. DETR's queries can still be fused."""

    def __init__(self, detector: nn.Module) -> None:
        own = {"rescale", "rescore", "min_bbox_size", "nms_pre", "max_per_img", "clip"}
        queries = isinstance(detector, DetectionTransformer)
        self.skip = frozenset(own if queries else {*own, "nms"})

    def candidates(self, detector: Any, batch: Batch, steps: PostProcessor) -> BoxTable:
        samples = detector.own_predict(batch.inputs, batch.samples, batch.rescale)
        return _table([sample.pred_instances for sample in samples])


class BeforeSuppression(Source):
    """The detector's own ``predict``, with our steps in the place of its box head's suppression.

    What follows that in the detector, such as a mask head, gets the final boxes.
    """

    skip = frozenset({"nms_pre", "clip"})

    @staticmethod
    def stage(detector: nn.Module) -> tuple[str, str] | None:
        """Name the head that suppresses the final boxes, and the method in which it does."""
        for name, method in (("roi_head", "predict_bbox"), ("bbox_head", "predict")):
            head = getattr(detector, name, None)
            if hasattr(head, method) and not isinstance(detector, DetectionTransformer):
                return name, method
        return None

    def candidates(self, detector: Any, batch: Batch, steps: PostProcessor) -> BoxTable:
        seen = []

        def keep_none(candidates: BoxTable) -> BoxTable:
            seen.append(candidates)
            return candidates[candidates.indices()[:0]]

        self._predict(detector, batch, keep_none)
        return seen[0]

    def detect(self, detector: Any, batch: Batch, steps: PostProcessor) -> BoxTable:
        samples = self._predict(detector, batch, lambda boxes: steps.select(boxes, batch.sizes))
        return steps.annotate(_table([sample.pred_instances for sample in samples]), batch.sizes)

    def _predict(self, detector: Any, batch: Batch, select: Callable[..., BoxTable]) -> SampleList:
        """Predict with shallow copies, so that the detector itself never changes."""
        name, method = self.stage(detector) or ("", "")
        detector, head = copy.copy(detector), copy.copy(getattr(detector, name))
        detector._modules = {**detector._modules, name: head}
        # Without `nms`, mmcv's `batched_nms` keeps every box.
        loose = dict(nms=None, max_per_img=2**31, min_bbox_size=-1)
        head.test_cfg = ConfigDict({**box_section(detector.test_cfg), **loose})
        stock = getattr(head, method)

        def suppress(*args: Any, **kwargs: Any) -> list[InstanceData]:
            call = inspect.signature(stock).bind(*args, **kwargs)
            rescale, call.arguments["rescale"] = call.arguments.get("rescale"), False
            chosen = select(_table(stock(*call.args, **call.kwargs)))
            if not rescale:  # a mask head wants input pixels, and rescales the boxes itself
                chosen.bboxes = chosen.bboxes * batch.sizes.scales[chosen.images]
            return chosen.to_instances(len(batch.samples), [*chosen.columns().keys() - {"images"}])

        setattr(head, method, suppress)
        return detector.own_predict(batch.inputs, batch.samples, batch.rescale)


class Decoded(Source):
    """The head's output maps, decoded by us for the whole batch at once."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self.skip = decoder, decoder.skip

    def candidates(self, detector: Any, batch: Batch, steps: PostProcessor) -> BoxTable:
        def of(inputs: Tensor) -> BoxTable:
            features = detector.extract_feat(inputs)
            return self.decode(detector, features, detector.bbox_head(features), batch.sizes, steps)

        if not steps.flip:
            return of(batch.inputs)
        widths = (batch.sizes.limits * batch.sizes.scales)[:, 0].round()
        columns = torch.arange(batch.inputs.size(3), device=widths.device)
        opposite = widths.long()[:, None] - 1 - columns
        columns = torch.where(opposite >= 0, opposite, columns)  # the padding stays where it is
        mirror = batch.inputs.gather(3, columns[:, None, None].expand_as(batch.inputs))
        return BoxTable.cat([of(batch.inputs), of(mirror).mirrored(widths)])

    def decode(
        self, detector: Any, features: Any, outputs: tuple, sizes: ImageSizes, steps: PostProcessor
    ) -> BoxTable:
        candidates = self.decoder.candidates(outputs, sizes, steps)
        if branch := detector.fitted_branch():
            candidates = branch(features, candidates, sizes.limits * sizes.scales)
        return candidates


def _table(batch: list[InstanceData]) -> BoxTable:
    if not all("bboxes" in each and "scores" in each and "labels" in each for each in batch):
        raise ValueError("This model does not return boxes with scores and labels.")
    table = BoxTable.from_instances(batch)
    boxes, scores = table.bboxes.reshape(-1, 4).float(), table.scores.float()
    return table.replace(bboxes=boxes, scores=scores, labels=table.labels.to(torch.long))
