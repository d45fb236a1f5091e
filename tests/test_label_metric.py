"""Evaluation reads labels as training does, and gives the stock numbers on clean files."""

import json

import numpy as np
import pytest
from label_helpers import (
    BOXES,
    as_sample,
    dataset,
    evaluate,
    written,
)
from mmdet.datasets import CocoDataset
from mmdet.evaluation import CocoMetric

from wlu_mmdet import WLUCocoMetric, WLUDataset
from wlu_mmdet.datasets.discovery import read_labels

pytestmark = pytest.mark.slow


def test_classwise_names_and_exported_ids(folder):
    file = written(folder, lambda c: c["categories"].reverse())
    classes = ("dog", "bird", "cat")
    samples = [as_sample(dataset(file).get_data_info(0), [BOXES[0], BOXES[0], BOXES[0]], [2, 0, 1])]
    metric = WLUCocoMetric(str(file), classwise=True, outfile_prefix=str(folder / "out"))
    metrics = evaluate(metric, samples, classes)
    assert next(iter(metrics)) == "coco/bbox_mAP"
    assert (metrics["coco/cat_precision"], metrics["coco/dog_precision"]) == (1, 0)
    exported = json.loads((folder / "out.bbox.json").read_text())
    assert [(r["image_id"], r["category_id"]) for r in exported] == [(1, 5), (1, 9)]


def assert_equals_stock(file, images, classes):
    options = dict(metainfo=dict(classes=classes), data_prefix=dict(img=str(images)))
    options["filter_cfg"] = dict(filter_empty_gt=True, min_size=32)
    ours, stock = WLUDataset(str(file), **options), CocoDataset(str(file), **options)
    rng, samples = np.random.default_rng(0), []
    assert len(ours) == len(stock)
    for row in range(len(stock)):
        info = ours.get_data_info(row)
        for instance in info["instances"]:
            del instance["area"]
        assert info == stock.get_data_info(row)
        boxes = np.array([each["bbox"] for each in info["instances"]]).reshape(-1, 4)
        labels = [each["bbox_label"] for each in info["instances"]]
        scores = rng.integers(1, 9, len(labels)) / 10
        samples.append(as_sample(info, boxes + rng.normal(0, 2, boxes.shape), labels, scores))
    expected = evaluate(CocoMetric(str(file), classwise=True), samples, classes)
    np.testing.assert_equal(
        evaluate(WLUCocoMetric(str(file), classwise=True), samples, classes), expected
    )
    assert 0.1 < expected["coco/bbox_mAP"] < 0.9


def test_clean_files_give_the_stock_numbers(scenes):
    assert_equals_stock(scenes / "train.json", scenes, ("warm", "cool"))


@pytest.mark.parametrize(
    "options",
    [
        {},
        dict(iou_thrs=np.array([0.3, 0.75])),
        dict(metric_items=["mAP_50", "mAP_s"]),
        dict(metric_items=["mAP", "AR@100"]),
        dict(metric=["bbox", "proposal"]),
        dict(proposal_nums=(1, 10, 100)),
    ],
)
def test_every_option_gives_the_stock_numbers_with_300_detections_an_image(scenes, options):
    file, classes = str(scenes / "train.json"), ("warm", "cool")
    data, rng, samples = dataset(scenes / "train.json", classes), np.random.default_rng(0), []
    for info in map(data.get_data_info, range(4)):
        near = rng.choice(info["instances"], 300)
        boxes = np.array([each["bbox"] for each in near]) + rng.normal(0, 3, (300, 4))
        samples.append(as_sample(info, boxes, [e["bbox_label"] for e in near], rng.random(300)))
    stock = CocoMetric(file, **options)
    stock.img_ids = [sample["img_id"] for sample in samples]
    expected = evaluate(stock, samples, classes)
    assert evaluate(WLUCocoMetric(file, **options), samples, classes) == expected
    assert max(expected.values()) > 0.05


@pytest.mark.parametrize("items", [None, ["AR@1000", "mAP", "AR@100"]])
def test_all_of_1200_objects_in_an_image_count_whichever_figures_are_named(folder, items):
    corners = [[i % 40, i // 40] for i in range(1200)]

    def crowd(labels):
        first = labels["annotations"][0]
        boxes = [dict(bbox=[*corner, 1, 1], area=1, id=i + 1) for i, corner in enumerate(corners)]
        labels["annotations"] = [first | box for box in boxes]

    file = written(folder, crowd)
    boxes = np.hstack([corners, np.add(corners, 1)])
    samples = [as_sample(dataset(file).get_data_info(0), boxes, [0] * 1200)]
    metric = WLUCocoMetric(str(file), metric_items=items, iou_thrs=np.array([0.5]))
    metrics = evaluate(metric, samples, ("cat", "dog"))
    assert metrics["coco/bbox_mAP"] == 1
    if items:
        assert list(metrics) == [f"coco/bbox_{item}" for item in items]
        assert (metrics["coco/bbox_AR@1000"], metrics["coco/bbox_AR@100"]) == (1, 0.083)


def test_real_files_give_the_stock_numbers(real_data):
    coco = real_data("coco_mini")
    assert_equals_stock(coco / "val.json", coco / "val", CocoDataset.METAINFO["classes"])


@pytest.mark.parametrize(
    ("predicted", "truth"),
    [
        ("roboflow_chess/_annotations.coco.json",) * 2,
        ("cvat/instances_default.json", "cvat/instances_v2.json"),
        ("cvat/instances_v2.json", "cvat/instances_default.json"),
    ],
)
def test_real_exports_score_1_for_their_own_boxes(predicted, truth, real_data):
    predicted, truth = (real_data("exports") / name for name in (predicted, truth))
    classes = tuple(sorted(read_labels(predicted).class_counts()))
    data = dataset(predicted, classes, test_mode=True)
    samples = [
        as_sample(
            info, *([each[key] for each in info["instances"]] for key in ("bbox", "bbox_label"))
        )
        for info in map(data.get_data_info, range(len(data)))
    ]
    assert evaluate(WLUCocoMetric(str(truth)), samples, classes)["coco/bbox_mAP"] == 1
