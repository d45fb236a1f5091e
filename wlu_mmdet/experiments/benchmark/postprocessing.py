"""Benchmark decoding and suppression on the outputs of a trained model."""

import importlib.util
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from mmcv.ops import batched_nms
from mmdet.models import YOLOV3Head
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData

from ...models import WLUDetector
from ...models.upgrades import baseline_plan
from ...postprocess import BoxTable, ImageSizes, PostProcessor
from ...postprocess.instances import to_instances
from ...postprocess.keys import with_keys
from ...postprocess.suppress import MNMS
from .comparison import Comparison


class RealOutputs:
    """A model's features and output maps for some prepared images."""

    @torch.no_grad()
    def __init__(self, model: Any, prepared: Sequence[dict]) -> None:
        pixels = [torch.from_numpy(each["img"]).permute(2, 0, 1) for each in prepared]
        inputs = model.data_preprocessor(dict(inputs=pixels))["inputs"]
        self.model, self.metas, self.device = model, list(prepared), inputs.device
        self.features = model.extract_feat(inputs)
        self.outputs = model.bbox_head(self.features)
        # The stock head would change channels-last maps in place.
        self.plain = [[level.contiguous() for level in maps] for maps in self.outputs]

        plan = model.wlu_plan()
        self.nms: Any = baseline_plan(model).post.with_nms("nms").nms
        self.stock_cfg = ConfigDict(with_keys(model.test_cfg, nms=self.nms))
        self.plan = plan if plan.post.fuses else replace(plan, post=plan.post.with_nms("MNMS"))

    def _candidates(self, post: PostProcessor) -> tuple[BoxTable, ImageSizes]:
        sizes = ImageSizes.of(self.metas, True, self.device)
        return self.plan.source.decode(self.features, self.outputs, sizes, post), sizes

    @torch.inference_mode()
    def ours(self) -> list[InstanceData]:
        """Return every image's detections from this plugin's post-processing."""
        candidates, sizes = self._candidates(self.plan.post)
        detections = self.plan.annotate(self.plan.post(candidates, sizes), sizes)
        return to_instances(detections, len(self.metas))

    @torch.inference_mode()
    def stock(self) -> list[InstanceData]:
        """Return every image's detections from MMDetection's ``predict_by_feat``."""
        head = self.model.bbox_head
        options = dict(batch_img_metas=self.metas, cfg=self.stock_cfg, rescale=True)
        if isinstance(head, YOLOV3Head):
            return YOLOV3Head.predict_by_feat(head, self.plain[0], **options)
        return head.predict_by_feat(*self.plain, **options)

    @torch.no_grad()
    def best_candidates(self, count: int) -> InstanceData:
        """Return the ``count`` best candidates. If there are too few, add shifted copies."""
        post = PostProcessor(nms_pre=count)
        candidates, sizes = self._candidates(post)
        (best,) = to_instances(post(candidates, sizes), 1)
        index = torch.arange(count, device=self.device)
        best, copies = best[index % len(best)], index[:, None] // len(best)
        boxes = best.bboxes + copies * sizes.limits * best.bboxes.new_tensor([1, 0, 1, 0])
        return InstanceData(bboxes=boxes, scores=best.scores, labels=best.labels)


def comparisons(model: WLUDetector, prepared: Sequence[dict]) -> Iterator[Comparison]:
    """Yield comparisons of our post-processing with stock, and of M-NMS with other libraries."""
    batch, singles = RealOutputs(model, prepared), [RealOutputs(model, [each]) for each in prepared]
    steps = "Decode" + " + variance branch" * bool(batch.plan.source.branch)
    steps += " + score" * bool(batch.plan.post.rescore)
    steps += " + M-NMS" + " + intervals" * bool(batch.plan.calibrator)
    against, count = "decode + NMS", len(prepared)
    yield Comparison(f"{steps}, batch {count}", batch.ours, batch.stock, against, 30)
    yield Comparison(
        f"{steps}, batch 1",
        lambda: [each.ours() for each in singles],
        lambda: [each.stock() for each in singles],
        against,
        30,
        repeats=count,
    )

    sets = [each.best_candidates(1000) for each in singles]
    mnms, work = MNMS(batch.nms.get("iou_threshold", 0.45)), "MNMS alone, 1,000 candidates"

    def fused() -> list:
        return list(map(mnms, sets))

    def plain() -> list:
        return [batched_nms(each.bboxes, each.scores, each.labels, batch.nms) for each in sets]

    def by_library() -> list:
        return [_weighted_fusion(each, mnms.iou_threshold) for each in sets]

    yield Comparison(work, fused, plain, "batched_nms", 30, repeats=count)
    if importlib.util.find_spec("ensemble_boxes"):
        yield Comparison(work, fused, by_library, "ensemble_boxes", 3, repeats=count)


def growth(model: WLUDetector, prepared: Sequence[dict]) -> Iterator[Comparison]:
    """Yield comparisons of M-NMS with itself, at ten times the candidates or the classes."""
    outputs, mnms = RealOutputs(model, prepared[:1]), MNMS()
    base, more = outputs.best_candidates(1000), outputs.best_candidates(10_000)
    finer = base.clone()
    finer.labels = base.labels * 10 + torch.arange(len(base), device=outputs.device) % 10
    for work, larger in (("10,000 candidates", more), ("ten times the classes", finer)):
        yield Comparison(
            f"MNMS, {work}", partial(mnms, larger), partial(mnms, base), "1,000 candidates", 15
        )


def _weighted_fusion(candidates: InstanceData, iou_threshold: float) -> object:
    from ensemble_boxes import non_maximum_weighted

    boxes, scores, labels = (
        candidates[name].cpu().numpy() for name in ("bboxes", "scores", "labels")
    )
    return non_maximum_weighted([boxes / np.max(boxes)], [scores], [labels], iou_thr=iou_threshold)
