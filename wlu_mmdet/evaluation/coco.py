"""``CocoMetric`` on labels that are read as ``WLUDataset`` reads them."""

from collections.abc import Sequence
from typing import Any

from mmdet.datasets.api_wrappers import COCO
from mmdet.evaluation import CocoMetric
from mmdet.registry import METRICS
from mmengine.fileio import dump, load
from mmengine.logging import print_log

from ..data.dataset import instances_of
from ..data.inspection import turned
from ..data.labels import Box, Labels, match_classes
from .ground_truth import labels_of_samples, load_ground_truth
from .matching import COCO_LIMIT, detection_limit, match, objects_table, stacked
from .precision import average_precision


@METRICS.register_module()
class WLUCocoMetric(CocoMetric):
    """``CocoMetric`` for boxes, with classes matched by name, on the images that were evaluated.

    Results that it writes with ``outfile_prefix`` have the file's own image and category ids.

    Where an image has over 100 objects of a class, COCO's limit on detections rises to fit them.

    Args:
        img_dir: The dataset's image folder.
        split: As for ``WLUDataset``, like ``voc_origin``, ``ignore_classes`` and ``omit_classes``.
    """

    def __init__(
        self,
        ann_file: str,
        split: str | None = None,
        img_dir: str | None = None,
        voc_origin: int | None = None,
        ignore_classes: Sequence[str] = (),
        omit_classes: Sequence[str] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if "segm" in self.metrics:
            raise ValueError("WLUCocoMetric reads no masks. Use CocoMetric for `segm`.")
        self.labels = load_ground_truth(ann_file, split, img_dir, voc_origin, self.backend_args)
        self.left_out = (ignore_classes, omit_classes)
        self._stock_limits = "proposal_nums" not in kwargs
        self._coco_api = COCO()  # with none, the stock code would look for labels in the samples

    @CocoMetric.dataset_meta.setter
    def dataset_meta(self, meta: dict) -> None:
        self._dataset_meta = meta
        # This fails now, not after training.
        self.class_map = match_classes(self.labels, meta["classes"], *self.left_out)

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            super().process(data_batch, [sample])
            self.results[-1][0]["img_path"] = sample.get("img_path")

    def compute_metrics(self, results: list) -> dict[str, float]:
        # pycocotools gets ids of our own: it loses id 0, and sorts classes by theirs. Images stay
        # in the order of their ids, which settles tied scores.
        results = sorted(results, key=lambda pair: (isinstance(i := pair[0]["img_id"], str), i))
        labels = labels_of_samples(
            self.labels, [(gt["img_id"], gt["img_path"]) for gt, _ in results]
        )
        self._coco_api = self._as_coco(labels)
        self.img_ids, self.cat_ids = self._coco_api.get_img_ids(), self._coco_api.get_cat_ids()
        numbered = [(gt, {**found, "img_id": i}) for i, (gt, found) in enumerate(results)]
        objects = objects_table([instances_of(image, self.class_map) for image in labels.images])
        limit = detection_limit(objects) if self._stock_limits else COCO_LIMIT
        if limit > COCO_LIMIT:
            self.proposal_nums = [100, 300, limit]
        metrics = super().compute_metrics(numbered)
        if limit > COCO_LIMIT and "bbox_mAP" in metrics:
            # pycocotools takes this one figure at 100 detections, whatever it is told.
            keys = ("bboxes", "scores", "labels")
            detections = stacked([{key: found[key] for key in keys} for _, found in results])
            mean_ap = average_precision(match(detections, objects, self.iou_thrs)).mean()
            metrics["bbox_mAP"] = round(float(mean_ap), 3)
            print_log(
                f"The images are dense: bbox_mAP is {mean_ap:.3f}, at maxDets={limit}.", "current"
            )
        if self.outfile_prefix:
            self._restore_ids(f"{self.outfile_prefix}.bbox.json", labels)
        # `save_best="auto"` follows the first key, which must not be one class's.
        return dict(sorted(metrics.items(), key=lambda item: item[0].endswith("_precision")))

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
        """Rewrite results in the file's terms. A class that it lacks has no id, and is left out."""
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
