"""``CocoMetric`` on labels that are read as ``WLUDataset`` reads them."""

from collections.abc import Sequence
from typing import Any

from mmdet.datasets.api_wrappers import COCO
from mmdet.evaluation import CocoMetric
from mmdet.registry import METRICS
from mmengine.fileio import dump, load

from ..data.inspection import turned
from ..data.labels import Box, Labels, match_classes
from .ground_truth import labels_of_samples, load_ground_truth


@METRICS.register_module()
class WLUCocoMetric(CocoMetric):
    """``CocoMetric`` for boxes, with classes matched by name, on the images that were evaluated.

    Results that it writes with ``outfile_prefix`` have the file's own image and category ids.

    Args:
        split: The key to read, if ``ann_file`` is a ``data.yaml``.
        img_dir: Where the images of VOC or YOLO labels are, if not in the usual place.
    """

    def __init__(
        self, ann_file: str, split: str | None = None, img_dir: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if "segm" in self.metrics:
            raise ValueError("WLUCocoMetric reads no masks. Use CocoMetric for `segm`.")
        self.labels = load_ground_truth(ann_file, split, img_dir, self.backend_args)
        self._coco_api = COCO()  # with none, the stock code would look for labels in the samples

    @CocoMetric.dataset_meta.setter
    def dataset_meta(self, meta: dict) -> None:
        self._dataset_meta = meta
        self.places = match_classes(self.labels, meta["classes"])  # fails now, not after training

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
        metrics = super().compute_metrics(numbered)
        if self.outfile_prefix:
            self._restore_ids(f"{self.outfile_prefix}.bbox.json", labels)
        # `save_best="auto"` follows the first key, which must not be one class's.
        return dict(sorted(metrics.items(), key=lambda item: item[0].endswith("_precision")))

    def _as_coco(self, labels: Labels) -> COCO:
        boxes = [(i, box) for i, image in enumerate(labels.images) for box in image.boxes]
        coco = COCO()
        coco.dataset = dict(
            info={},
            images=[dict(id=i) for i in range(len(labels.images))],
            categories=[dict(id=i, name=n) for i, n in enumerate(self.dataset_meta["classes"])],
            annotations=[
                dict(
                    id=number,
                    image_id=image,
                    category_id=self.places[box.name],
                    bbox=list(box[:4]),
                    area=box.area or box.width * box.height,
                    iscrowd=int(box.crowd),
                )
                for number, (image, box) in enumerate(boxes, 1)
                if box.name in self.places
            ],
        )
        coco.createIndex()
        return coco

    def _restore_ids(self, path: str, labels: Labels) -> None:
        """Rewrite results in the file's terms. A class that it lacks has no id, and is left out."""
        counts = self.labels.class_counts()
        ids = {
            self.places[n]: labels.category_ids[n]
            for n in sorted(self.places, key=counts.__getitem__)
        }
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
