"""The one path from candidates to detections."""

from collections.abc import Mapping, Set
from typing import Any, Protocol

from mmdet.registry import TASK_UTILS

from ..core.boxes import box_sizes
from ..core.coverage import Coverage
from ..core.table import IN_PIXELS, BoxTable, ImageSizes, first_of_each, where
from .keys import box_section, flattened
from .rescore import Rescorer
from .suppress import MNMS, NMS, SoftNMS, Suppressor

_MMCV_NAMES = {"nms": NMS, "soft_nms": SoftNMS}


class Annotator(Protocol):
    """What post-processing needs of a calibration."""

    def annotate(self, detections: BoxTable, sizes: ImageSizes, coverage: Coverage) -> BoxTable: ...
    def describe(self, coverage: Coverage) -> dict[str, Any]: ...


class PostProcessor:
    """``test_cfg``, parsed, and the steps that it describes. A missing key turns its step off.

    Args:
        calibration: With one, the detections get intervals.
        skip: The steps that the source of the candidates has taken or does without: keys of
            ``test_cfg``, ``rescale``, and ``clip``, which fused boxes and intervals still get.
    """

    def __init__(
        self,
        test_cfg: Mapping[str, Any],
        calibration: Annotator | None = None,
        skip: Set[str] = frozenset(),
    ) -> None:
        given = flattened(test_cfg)
        self.flip: bool = given.get("flip", False)  # add the candidates of the mirror image
        # A decoder applies these three, each in its head's own way.
        self.conf_thr: float = given.get("conf_thr", -1)
        self.score_thr: float = given.get("score_thr", 0)
        self.per_level: int = given.get("nms_pre", -1)

        own = {key: value for key, value in given.items() if key not in skip}
        rescore, nms = own.get("rescore"), own.get("nms")
        self.correct_edges: bool = own.get("correct_edges", False)
        self.rescales = "rescale" not in skip
        self.rescore: Rescorer | None = _build(rescore, Rescorer, {}) if rescore else None
        self.min_bbox_size: float = own.get("min_bbox_size", -1)
        self.final_score_thr: float = own.get("final_score_thr", 0)
        self.nms_pre: int = own.get("nms_pre", -1)
        self.suppress: Suppressor | None = (
            _build({"type": "nms", **nms}, Suppressor, _MMCV_NAMES) if nms else None
        )
        self.clips = "clip" not in skip or self.fuses or "intervals" in own
        self.max_per_img: int = own.get("max_per_img", -1)
        self.coverage = Coverage(**own.get("intervals") or {})
        self.calibration = calibration
        # This also raises if the calibration's boxes are too few for the level.
        self.description = calibration.describe(self.coverage) if calibration else None

    @property
    def fuses(self) -> bool:
        return isinstance(self.suppress, MNMS)

    @property
    def is_stock(self) -> bool:
        """Whether every step of ours is off."""
        steps = (self.flip, self.correct_edges, self.rescore, self.final_score_thr, self.fuses)
        return not (any(steps) or self.calibration)

    @property
    def needs(self) -> set[str]:
        """The columns of uncertainty that the candidates must have."""
        needs = {step.needs for step in (self.rescore, self.suppress) if step and step.needs}
        return needs | ({"shifts"} if self.correct_edges else set())

    def __call__(self, candidates: BoxTable, sizes: ImageSizes) -> BoxTable:
        """Return a batch's detections in the pixels of ``sizes``, by image and then best first."""
        return self.annotate(self.select(candidates, sizes), sizes)

    def select(self, boxes: BoxTable, sizes: ImageSizes, with_nms: bool = True) -> BoxTable:
        """Choose and place the final boxes. Without NMS, give all that would have entered it."""
        if self.correct_edges:  # which leaves no error to expect
            shifts = boxes.require("shifts")
            boxes = boxes.replace(bboxes=boxes.bboxes + shifts, shifts=shifts * 0)
        if self.rescales:
            scales, columns = sizes.scales.index_select(0, boxes.images), boxes.columns()
            rescaled = {name: columns[name] / scales for name in IN_PIXELS if name in columns}
            boxes = boxes.replace(**rescaled, cells=None, origins=None)
        if self.rescore:
            boxes = self.rescore.apply(boxes)

        usable = boxes.finite() & (boxes.scores >= self.final_score_thr)
        if self.min_bbox_size >= 0:
            usable = usable & (box_sizes(boxes.bboxes).amin(dim=1) > self.min_bbox_size)
        boxes = boxes[first_of_each(boxes.images, boxes.best_first(where(usable)), self.nms_pre)]
        if with_nms and self.suppress:
            boxes = self.suppress.apply(boxes)

        if self.clips:
            limits = sizes.limits.index_select(0, boxes.images)
            boxes = boxes.replace(bboxes=boxes.bboxes.relu().minimum(limits))
            rows = where(box_sizes(boxes.bboxes).amin(dim=1) > 0)  # the others lie outside
        else:
            rows = boxes.indices()
        return boxes[first_of_each(boxes.images, rows, self.max_per_img if with_nms else -1)]

    def annotate(self, detections: BoxTable, sizes: ImageSizes) -> BoxTable:
        if not self.calibration:
            return detections
        return self.calibration.annotate(detections, sizes, self.coverage)


def with_keys(test_cfg: Mapping[str, Any], **keys: Any) -> dict[str, Any]:
    """Return a copy with these keys set where the detector's box head reads them."""
    section = flattened(test_cfg) | keys
    if box_section(test_cfg) is test_cfg:
        return section
    return {**{k: v for k, v in test_cfg.items() if k not in section}, "rcnn": section}


def fusing(test_cfg: Mapping[str, Any], kind: str = "MNMS") -> dict[str, Any]:
    """Return an ``nms`` of this kind, which groups boxes as the config's own does."""
    nms = flattened(test_cfg).get("nms") or dict(iou_threshold=0.7)  # queries seldom overlap more
    return {"type": kind, **{k: nms[k] for k in ("iou_threshold", "class_agnostic") if k in nms}}


def without_steps_that_need(test_cfg: Mapping[str, Any], columns: Set[str]) -> dict[str, Any]:
    """Turn off the steps that need any of ``columns``. Fusion by variance becomes M-NMS."""
    kept = {k: v for k, v in test_cfg.items() if not PostProcessor({k: v}).needs & columns}
    if "nms" in test_cfg and "nms" not in kept:
        kept["nms"] = fusing(test_cfg)
    return kept


def _build(settings: Mapping[str, Any], base: type, aliases: Mapping[str, type]) -> Any:
    kind = settings["type"]
    kind = aliases.get(getattr(kind, "__name__", kind), kind)  # new-style configs give functions
    if isinstance(kind, str) and kind not in TASK_UTILS:
        parts = TASK_UTILS.module_dict.items()
        known = [name for name, part in parts if base in getattr(part, "__mro__", ())]
        raise ValueError(f"test_cfg has the type {kind!r}. Choose from {[*aliases, *known]}.")
    return TASK_UTILS.build({**settings, "type": kind})
