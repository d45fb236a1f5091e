"""A metric for uncertainty, to use together with ``CocoMetric``."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmdet.registry import METRICS
from mmengine.evaluator import BaseMetric

from ..core.errors import false_positives_to_find, positives_at_score, rank_correlations
from ..core.files import replacing
from ..core.labelled import objects_table, stacked
from ..core.matching import match
from ..core.precision import average_precision
from ..core.quality import interval_quality
from ..core.table import PUBLIC
from ..datasets.labels import instances_of, match_classes
from ..engine.metrics.ground_truth import labels_of_samples, load_ground_truth
from .plots import reliability

IOUS = (0.5, 0.75, 0.9)


@METRICS.register_module()
class UncertaintyMetric(BaseMetric):
    """AP90, true and false positives, how well uncertainty ranks errors, and coverage.

    Args:
        ann_file: The labels. By default, the ground truth is what the pipeline loads, which must
            be in pixels of the original image.
        score_thr: The fixed score at which positives are counted.
        recalls: The recall at which false positives are counted, at IoU 0.5, 0.75 and 0.9.
        plot: The image file to write a calibrated model's reliability plot to.
        split, img_dir, backend_args, voc_origin, ignore_classes, omit_classes, rename_classes:
            As in ``WLUCocoMetric``.
    """

    default_prefix = "wlu"

    def __init__(
        self,
        ann_file: str | None = None,
        score_thr: float = 0.3,
        recalls: Sequence[float] = (0.5, 0.25, 0.02),
        plot: str | None = None,
        split: str | None = None,
        img_dir: str | None = None,
        backend_args: dict | None = None,
        voc_origin: int | None = None,
        ignore_classes: Sequence[str] = (),
        omit_classes: Sequence[str] = (),
        rename_classes: dict[str, str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if len(recalls) != len(IOUS):
            raise ValueError(f"recalls needs one value for each IoU of {IOUS}.")
        self.labels = (
            load_ground_truth(ann_file, split, img_dir, voc_origin, backend_args)
            if ann_file
            else None
        )
        self.class_options = (ignore_classes, omit_classes, rename_classes)
        self.score_thr, self.recalls, self.plot = score_thr, np.array(recalls), plot

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            detections = sample["pred_instances"]
            detections = {
                name: detections[name].cpu().numpy() for name in PUBLIC if name in detections
            }
            detections["limits"] = np.tile(
                sample["ori_shape"][1::-1], (len(detections["scores"]), 2)
            )
            instances = None if self.labels else _pipeline_instances(sample)
            name = (sample["img_id"], sample.get("img_path"))
            self.results.append((name, detections, instances, sample.get("intervals")))

    def compute_metrics(self, results: list) -> dict[str, float]:
        names, detections, instances, descriptions = zip(*results, strict=True)
        if self.labels:
            labels = labels_of_samples(self.labels, names)
            class_map = match_classes(
                self.labels, self.dataset_meta["classes"], *self.class_options
            )
            instances = tuple(instances_of(image, class_map) for image in labels.images)
        matches = match(stacked(detections), objects_table(instances), IOUS)

        metrics = {"AP90": average_precision(matches)[2]}
        true, false = positives_at_score(matches, self.score_thr)
        true_at_recall = np.ceil(self.recalls * matches.counted.sum()).astype(int)
        at_recall = false_positives_to_find(matches, true_at_recall)
        for name, counts in (("TP", true), ("FP", false), ("FP_at_recall", at_recall)):
            metrics |= {f"{name}_{iou * 100:.0f}": n for iou, n in zip(IOUS, counts, strict=True)}
        metrics |= {f"rank_corr_{name}": rho for name, rho in rank_correlations(matches).items()}
        if descriptions[0]:
            metrics |= self._interval_metrics(interval_quality(matches, descriptions[0]))
        return {name: float(value) for name, value in metrics.items()}

    def _interval_metrics(self, quality: dict[str, Any]) -> dict[str, float]:
        metrics = {f"matched_{group}": count for group, count in quality["boxes"].items()}
        for name, method in quality["methods"].items():
            values = {f"coverage_{group}": share for group, share in method["coverage"].items()}
            values |= {key: method[key] for key in ("width", "interval_score")}
            metrics |= {key if name == "ours" else f"{name}_{key}": values[key] for key in values}
        for kind, prefix in dict(sizes="size", probabilities="probability").items():
            metrics |= {f"{prefix}_{key}": value for key, value in quality.get(kind, {}).items()}
        if self.plot and quality["methods"]:
            with replacing(Path(self.plot)) as scratch:
                reliability(quality).save(scratch)
        return {name.removesuffix("_all"): value for name, value in metrics.items()}


def _pipeline_instances(sample: dict) -> list[dict]:
    """Return the ground truth that the pipeline loaded, as a dataset's ``instances``."""
    if "bboxes" not in sample.get("gt_instances", ()):
        raise ValueError("UncertaintyMetric needs ann_file, or LoadAnnotations in the pipeline.")
    parts = (sample["gt_instances"], sample.get("ignored_instances"))
    return [
        dict(bbox=box, bbox_label=label, ignore_flag=crowd)
        for crowd, part in enumerate(parts)
        if part
        for box, label in zip(part["bboxes"].tolist(), part["labels"].tolist(), strict=True)
    ]
