"""``CocoMetric`` for every label format that ``WLUDataset`` reads."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from mmdet.datasets.api_wrappers import COCO
from mmdet.evaluation import CocoMetric
from mmdet.registry import METRICS
from mmengine.fileio import dump, load
from mmengine.logging import print_log
from tabulate import tabulate

from ...core.labelled import objects_table, stacked
from ...core.matching import detection_limit, match
from ...core.precision import class_precisions
from ...core.table import BoxTable
from ...datasets.inspection import turned
from ...datasets.labels import Box, Labels, instances_of, match_classes
from .ground_truth import labels_of_samples, load_ground_truth

# The area range and IoU threshold of each AP. None means the mean over all thresholds.
_APS = dict(
    mAP=("all", None),
    mAP_50=("all", 0.5),
    mAP_75=("all", 0.75),
    mAP_s=("small", None),
    mAP_m=("medium", None),
    mAP_l=("large", None),
)


@METRICS.register_module()
class WLUCocoMetric(CocoMetric):
    """``CocoMetric`` for boxes, which matches classes by name and counts only evaluated images.

    Results written with ``outfile_prefix`` use the image and category ids of the label file. If an
    image has over 100 objects of one class, COCO's limit on detections is raised to fit them.

    Args:
        ann_file: The labels, in any format that ``WLUDataset`` reads.
        img_dir: The dataset's image folder.
        split, voc_origin, ignore_classes, omit_classes, rename_classes: As in ``WLUDataset``.
    """

    def __init__(
        self,
        ann_file: str,
        split: str | None = None,
        img_dir: str | None = None,
        voc_origin: int | None = None,
        ignore_classes: Sequence[str] = (),
        omit_classes: Sequence[str] = (),
        rename_classes: dict[str, str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if "segm" in self.metrics:
            raise ValueError("WLUCocoMetric reads no masks. Use CocoMetric for `segm`.")
        self.labels = load_ground_truth(ann_file, split, img_dir, voc_origin, self.backend_args)
        self.class_options = (ignore_classes, omit_classes, rename_classes)
        self._stock_limits = "proposal_nums" not in kwargs
        self._coco_api = COCO()  # if None, CocoMetric would look for labels in the samples

    @CocoMetric.dataset_meta.setter
    def dataset_meta(self, meta: dict) -> None:
        self._dataset_meta = meta
        # Match the classes here, so that a mismatch fails before training.
        self.class_map = match_classes(self.labels, meta["classes"], *self.class_options)

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            super().process(data_batch, [sample])
            self.results[-1][0]["img_path"] = sample.get("img_path")

    def compute_metrics(self, results: list) -> dict[str, float]:
        # Renumber everything for pycocotools, which loses annotation id 0 and sorts classes by id.
        # Images stay in the order of their original ids, because that order breaks tied scores.
        results = sorted(results, key=lambda pair: (isinstance(i := pair[0]["img_id"], str), i))
        labels = labels_of_samples(
            self.labels, [(gt["img_id"], gt["img_path"]) for gt, _ in results]
        )
        numbered = [(gt, {**prediction, "img_id": i}) for i, (gt, prediction) in enumerate(results)]
        metrics, stock = {}, copy.copy(self)
        if self._stock_limits and "bbox" in self.metrics and not self.format_only:
            objects = objects_table([instances_of(item, self.class_map) for item in labels.images])
            metrics = self._average_precisions([prediction for _, prediction in results], objects)
            stock.proposal_nums = [100, 300, max(detection_limit(objects), 1000)]
            if recalls := [item for item in self.metric_items or () if item not in _APS]:
                stock.metric_items, stock.classwise = recalls, False
            else:
                stock.metrics = [name for name in self.metrics if name != "bbox"]
        if stock.metrics or self.outfile_prefix:
            stock._coco_api = coco = self._as_coco(labels)
            stock.img_ids, stock.cat_ids = coco.get_img_ids(), coco.get_cat_ids()
            metrics |= CocoMetric.compute_metrics(stock, numbered)
        if self.outfile_prefix:
            self._restore_ids(f"{self.outfile_prefix}.bbox.json", labels)
        # `save_best="auto"` uses the first key, so the per-class APs go last.
        return dict(sorted(metrics.items(), key=lambda item: item[0].endswith("_precision")))

    def _average_precisions(self, predictions: list[dict], objects: BoxTable) -> dict[str, float]:
        """Return the same six APs and per-class APs as pycocotools, but faster.

        A recall in ``metric_items`` gets NaN as a placeholder, which keeps the order of the keys.
        """
        keys = ("bboxes", "scores", "labels")
        detections = stacked([{key: image[key] for key in keys} for image in predictions])
        ious, limit = np.array(self.iou_thrs), detection_limit(objects)

        @functools.cache
        def by_class(area: str, limit: int) -> dict[int, np.ndarray]:
            matches = match(detections, objects, self.iou_thrs, area, limit)
            return class_precisions(matches, np.ones((1, len(predictions))))

        def mean(aps: list[np.ndarray], iou: float | None) -> float:
            values = np.reshape(aps, (-1, len(ious)))[:, ious == iou if iou else slice(None)]
            return round(float(values.mean()), 3) if values.size else -1.0

        def row(classes: Sequence[int]) -> list[float]:
            # As in MMDetection, mAP counts 100 detections and the other APs 1,000.
            limits = [limit, *[max(limit, 1000)] * 5]
            cells = zip(_APS.values(), limits, strict=True)
            tables = [(by_class(area, cap), iou) for (area, iou), cap in cells]
            return [mean([aps[c] for c in classes if c in aps], iou) for aps, iou in tables]

        names = self.dataset_meta["classes"]
        overall = dict(zip(_APS, row(range(len(names))), strict=True))
        metrics = {f"bbox_{key}": overall.get(key, np.nan) for key in self.metric_items or _APS}
        rows: list[list] = [["all", *overall.values()]]
        for label, name in enumerate(names if self.classwise else ()):
            rows.append([name, *row([label])])
            metrics[f"{name}_precision"] = rows[-1][1] if rows[-1][1] >= 0 else np.nan
        print_log(f"\n{tabulate(rows, ['category', *_APS], floatfmt='.3f')}", "current")
        copypaste = " ".join(f"{value:.3f}" for value in overall.values())
        print_log(f"bbox_mAP_copypaste: {copypaste}", "current")
        return metrics

    def _as_coco(self, labels: Labels) -> COCO:
        boxes = [
            (i, *pair)
            for i, image in enumerate(labels.images)
            for pair in self.class_map.boxes(image)
        ]
        coco = COCO()
        coco.dataset = dict(
            info={},
            images=[dict(id=i) for i in range(len(labels.images))],
            categories=[dict(id=i, name=n) for i, n in enumerate(self.dataset_meta["classes"])],
            annotations=[
                dict(
                    id=number,
                    image_id=image,
                    category_id=label,
                    bbox=list(box[:4]),
                    area=box.area or box.width * box.height,
                    iscrowd=int(box.crowd),
                )
                for number, (image, box, label) in enumerate(boxes, 1)
            ],
        )
        coco.createIndex()
        return coco

    def _restore_ids(self, path: str, labels: Labels) -> None:
        """Rewrite results with the label file's ids and orientation. Drop classes it lacks."""
        counts, places = self.labels.class_counts(), self.class_map.places
        ids = {places[n]: labels.category_ids[n] for n in sorted(places, key=counts.__getitem__)}
        records = [record for record in load(path) if record["category_id"] in ids]
        for record in records:
            image = labels.images[record["image_id"]]
            record.update(image_id=image.id, category_id=ids[record["category_id"]])
            if image.size and image.turned != 1:
                back = {6: 8, 8: 6}.get(image.turned, image.turned)
                record["bbox"] = turned(
                    Box._make([*record["bbox"], "", False, None]), back, image.size
                )[:4]
        dump(records, path)
