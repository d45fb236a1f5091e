"""``test_cfg``, parsed once, and the one path from candidates to detections."""

import copy
from collections.abc import Mapping, Set
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

from mmdet.registry import TASK_UTILS

from ..core.boxes import box_sizes
from ..core.table import IN_PIXELS, BoxTable, ImageSizes, first_of_each, where
from .keys import flattened
from .rescore import Rescorer
from .suppress import MNMS, NMS, SoftNMS, Suppressor

_MMCV_TYPES = {"nms": NMS, "soft_nms": SoftNMS}


@dataclass
class PostProcessor:
    """The keys of ``test_cfg``, in the order of their steps. Each default turns its step off.

    ``docs/predictions.md`` explains the keys. The first three are applied by the source of the
    candidates, because each head gives them its own meaning.

    Attributes:
        skip: The steps that the source has taken already, or does without: keys of ``test_cfg``,
            ``rescale`` to the original image, and ``clip`` to its borders.
    """

    flip: bool = False
    conf_thr: float = -1
    score_thr: float = 0
    correct_edges: bool = False
    rescore: dict | None = None
    min_bbox_size: float = -1
    final_score_thr: float = 0
    nms_pre: int = -1
    nms: dict | None = None
    max_per_img: int = -1
    skip: frozenset[str] = frozenset()

    @classmethod
    def parse(cls, test_cfg: Mapping[str, Any]) -> "PostProcessor":
        """Return the post-processor that a detector's ``test_cfg`` describes."""
        given = flattened(test_cfg)
        keys = {each.name for each in fields(cls)} & given.keys()
        return cls(**{key: copy.deepcopy(given[key]) for key in keys if given[key] is not None})

    def replace(self, **keys: Any) -> "PostProcessor":
        """Return a copy with other values for these keys."""
        return replace(self, **keys)

    def changes_from(self, other: "PostProcessor") -> dict[str, Any]:
        """Return the keys of ``test_cfg`` that turn ``other`` into this post-processor."""
        names = [each.name for each in fields(self) if each.name != "skip"]
        return {n: getattr(self, n) for n in names if getattr(self, n) != getattr(other, n)}

    @cached_property
    def rescorer(self) -> Rescorer | None:
        """The object that ``rescore`` describes."""
        return _build(self.rescore, Rescorer, {}) if self._applies("rescore") else None

    @cached_property
    def suppressor(self) -> Suppressor | None:
        """The object that ``nms`` describes."""
        return _build(self.nms, Suppressor, _MMCV_TYPES) if self._applies("nms") else None

    @property
    def fuses(self) -> bool:
        """Whether ``nms`` names one of the plugin's types, which all fuse boxes."""
        return _type_name(self.nms or {}) not in _MMCV_TYPES

    @property
    def is_stock(self) -> bool:
        """Whether every step that the plugin adds is off."""
        return not any(
            (self.flip, self.correct_edges, self.rescore, self.final_score_thr, self.fuses)
        )

    @property
    def needs(self) -> set[str]:
        """The columns of uncertainty that the candidates must have."""
        needs = {step.needs for step in (self.rescorer, self.suppressor) if step and step.needs}
        return needs | ({"shifts"} if self.correct_edges else set())

    def with_nms(self, type: str, **options: Any) -> "PostProcessor":
        """Return a copy with another type of suppression, which groups boxes in the same way."""
        nms = self.nms or dict(iou_threshold=0.7)  # DETR has no NMS; its boxes seldom overlap more
        kept = {key: nms[key] for key in ("iou_threshold", "class_agnostic") if key in nms}
        return self.replace(nms={"type": type, **kept, **options})

    def without(self, columns: Set[str]) -> "PostProcessor":
        """Return a copy without the steps that need any of ``columns``. Fusion becomes M-NMS."""
        post = self.replace(correct_edges=self.correct_edges and "shifts" not in columns)
        if self.rescorer and self.rescorer.needs in columns:
            post = post.replace(rescore=None)
        if self.fuses and self.suppressor and self.suppressor.needs in columns:
            post = post.with_nms("MNMS")
        return post

    def __call__(self, boxes: BoxTable, sizes: ImageSizes, with_nms: bool = True) -> BoxTable:
        """Turn a batch's candidates into detections.

        Args:
            boxes: The candidates, in pixels of the network's input.
            sizes: The geometry of the images.
            with_nms: If false, return all boxes that would have entered suppression.

        Returns:
            Boxes in the pixels of ``sizes.limits``, sorted by image and then by descending score.
        """
        if self.correct_edges:
            shifts = boxes.require("shifts")
            boxes = boxes.replace(bboxes=boxes.bboxes + shifts, shifts=shifts * 0)
        if "rescale" not in self.skip:
            scales, columns = sizes.scales.index_select(0, boxes.images), boxes.columns()
            rescaled = {name: columns[name] / scales for name in IN_PIXELS if name in columns}
            boxes = boxes.replace(**rescaled, cells=None, origins=None)
        if self.rescorer:
            boxes = self.rescorer.apply(boxes)

        usable = boxes.finite() & (boxes.scores >= self.final_score_thr)
        if (min_size := self._limit("min_bbox_size")) >= 0:
            usable = usable & (box_sizes(boxes.bboxes).amin(dim=1) > min_size)
        rows = boxes.best_first(where(usable))
        boxes = boxes[first_of_each(boxes.images, rows, self._limit("nms_pre"))]
        if with_nms and self.suppressor:
            boxes = self.suppressor.apply(boxes)

        if "clip" not in self.skip or isinstance(self.suppressor, MNMS):
            limits = sizes.limits.index_select(0, boxes.images)
            boxes = boxes.replace(bboxes=boxes.bboxes.relu().minimum(limits))
            rows = where(box_sizes(boxes.bboxes).amin(dim=1) > 0)  # the others lie outside
        else:
            rows = boxes.indices()
        limit = self._limit("max_per_img") if with_nms else -1
        return boxes[first_of_each(boxes.images, rows, limit)]

    def _applies(self, key: str) -> bool:
        return bool(getattr(self, key)) and key not in self.skip

    def _limit(self, key: str) -> int:
        return -1 if key in self.skip else getattr(self, key)


def _type_name(settings: Mapping[str, Any]) -> str:
    kind = settings.get("type") or "nms"
    return getattr(kind, "__name__", kind)  # a new-style config holds the class or function itself


def _build(settings: Any, base: type, aliases: Mapping[str, type]) -> Any:
    kind = aliases.get(_type_name(settings), settings.get("type"))
    if isinstance(kind, str) and kind not in TASK_UTILS:
        parts = TASK_UTILS.module_dict.items()
        known = [name for name, part in parts if base in getattr(part, "__mro__", ())]
        raise ValueError(f"test_cfg has the type {kind!r}. Choose from {[*aliases, *known]}.")
    return TASK_UTILS.build({**settings, "type": kind})
