"""One small labelled image, and the result that every way of writing it must give."""

import copy
import json

import numpy as np
import torch

from wlu_mmdet import UncertaintyMetric, WLUCocoMetric, WLUDataset

CLASSES = ("cat", "dog")
BOXES = [[10, 10, 40, 30], [60, 40, 100, 80]]
PIPELINE = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations"),
    dict(type="PackDetInputs"),
]
CLEAN = dict(
    images=[dict(id=1, file_name="a.jpg", width=128, height=96)],
    categories=[dict(id=5, name="cat"), dict(id=9, name="dog")],
    annotations=[
        dict(id=1, image_id=1, category_id=5, bbox=[10, 10, 30, 20], area=600, iscrowd=0),
        dict(id=2, image_id=1, category_id=9, bbox=[60, 40, 40, 40], area=1600, iscrowd=0),
    ],
)


def written(folder, edit=lambda _: None):
    content = copy.deepcopy(CLEAN)
    edit(content)
    (folder / "labels.json").write_text(json.dumps(content))
    return folder / "labels.json"


def dataset(file, classes=CLASSES, images=None, **options):
    prefix = dict(img=str(images or file.parent))
    return WLUDataset(
        str(file), dict(classes=classes), data_prefix=prefix, pipeline=PIPELINE, **options
    )


def as_sample(info, boxes, labels, scores=None):
    found = dict(bboxes=torch.tensor(boxes).float().view(-1, 4), labels=torch.tensor(labels).long())
    found["scores"] = torch.ones(len(labels)) if scores is None else torch.tensor(scores)
    return dict(info, ori_shape=(info["height"], info["width"]), pred_instances=found)


def evaluate(metric, samples, classes=CLASSES):
    metric.dataset_meta = dict(classes=classes)
    metric.process(None, samples)
    return metric.evaluate(len(samples))


def assert_clean(file, classes=CLASSES, images=None, **options):
    data = dataset(file, classes, images, **options)
    assert len(data) == 1
    info, labels = data.get_data_info(0), [classes.index(name) for name in CLASSES]
    np.testing.assert_allclose([each["bbox"] for each in info["instances"]], BOXES, atol=0.01)
    assert [(each["bbox_label"], each["ignore_flag"]) for each in info["instances"]] == [
        (i, 0) for i in labels
    ]
    samples = [as_sample(info, BOXES, labels)]
    assert evaluate(WLUCocoMetric(str(file), **options), samples, classes)["coco/bbox_mAP"] == 1
    assert evaluate(UncertaintyMetric(str(file), **options), samples, classes)["wlu/TP_90"] == 2
    return data


def first(section, **changes):
    return lambda content: content[section][0].update(changes)
