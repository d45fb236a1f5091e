import json
import math

import numpy as np
import pytest
import torch
from mmengine.evaluator import Evaluator
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from wlu_mmdet.core import precision
from wlu_mmdet.core.bootstrap import Bootstrap
from wlu_mmdet.core.errors import false_positives_to_find, positives_at_score
from wlu_mmdet.core.labelled import objects_table
from wlu_mmdet.core.matching import AREAS, match
from wlu_mmdet.core.precision import average_precision
from wlu_mmdet.core.scenes import Scenes
from wlu_mmdet.core.table import BoxTable

IMAGES = 6


def scene(seed):
    """Crowded objects on a coarse lattice, so that IoUs tie, and noisy detections of them."""
    rng = np.random.default_rng(seed)
    corners = rng.integers(0, 8, (70, 2)) * 8.0
    boxes = np.hstack([corners, corners + rng.integers(2, 16, (70, 2)) * 8])
    objects = BoxTable(
        scores=None,
        images=rng.integers(IMAGES - 1, size=70),
        bboxes=boxes,
        labels=rng.integers(3, size=70),
        crowd=rng.random(70) < 0.15,
        areas=(boxes[:, 2:] - boxes[:, :2]).prod(axis=1) * 0.7,
    )
    found = objects[rng.integers(70, size=400)]
    found.bboxes += rng.integers(-1, 2, (400, 4)) * 4
    found.images[:120], found.labels[:120] = seed % IMAGES, 0  # more than COCO takes
    found.labels[-20:] = 3
    found.scores = rng.integers(1, 50, 400) / 50
    return found, objects


def pycocotools(found, objects, images=range(IMAGES)):
    def records(table):
        return [
            dict(
                image_id=new + 1,
                category_id=int(table.labels[i]),
                bbox=[*table.bboxes[i, :2], *(table.bboxes[i, 2:] - table.bboxes[i, :2])],
                row=i,
            )
            for new, image in enumerate(images)
            for i in np.flatnonzero(table.images == image)
        ]

    truth = COCO()
    truth.dataset = dict(
        info={},
        images=[dict(id=i + 1) for i in range(len(images))],
        categories=[dict(id=i) for i in range(4)],
        annotations=[
            dict(r, id=n + 1, iscrowd=objects.crowd[r["row"]], area=objects.areas[r["row"]])
            for n, r in enumerate(records(objects))
        ],
    )
    truth.createIndex()
    results = truth.loadRes([dict(r, score=found.scores[r["row"]]) for r in records(found)])
    evaluation = COCOeval(truth, results, "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    return evaluation


def ap_of(evaluation, area=0):
    table = evaluation.eval["precision"][..., area, -1]
    return np.ma.masked_less(table, 0).mean(axis=(1, 2)).filled(np.nan)


@pytest.mark.parametrize("seed", range(6))
def test_matches_and_ap_equal_pycocotools(seed):
    found, objects = scene(seed)
    reference = pycocotools(found, objects)
    for i, area in enumerate(AREAS):
        ours = average_precision(match(found, objects, area=area))
        np.testing.assert_allclose(ours, ap_of(reference, i), atol=1e-12)

    cells = [cell for cell in reference.evalImgs if cell and cell["aRng"] == [0, 1e10]]
    hit, ignored = (np.hstack([c[key] for c in cells]) > 0 for key in ("dtMatches", "dtIgnore"))
    true, false = positives_at_score(match(found, objects), 0)
    assert ignored.any()
    assert true.tolist() == (hit & ~ignored).sum(axis=1).tolist()
    assert false.tolist() == (~hit & ~ignored).sum(axis=1).tolist()


@pytest.mark.parametrize("seed", range(3))
def test_a_resample_equals_pycocotools_on_repeated_images(seed, monkeypatch):
    monkeypatch.setattr(precision, "_MAX_CELLS", 300)
    found, objects = scene(seed)
    found.scores += np.linspace(0, 0.01, 400)  # copies of tied boxes could go in either order
    weights = Bootstrap(Scenes(np.arange(IMAGES)), 3).weights
    for ours, counts in zip(
        average_precision(match(found, objects), weights), weights, strict=True
    ):
        expected = ap_of(pycocotools(found, objects, np.repeat(range(IMAGES), counts.astype(int))))
        np.testing.assert_allclose(ours, expected, atol=1e-12)


def test_lowering_every_score_wins_nothing_at_equal_recall():
    found, objects = scene(0)
    plain, timid = (match(found.replace(scores=found.scores * f), objects, [0.5]) for f in (1, 0.4))
    (true,), (false,) = positives_at_score(plain, 0.3)
    assert positives_at_score(timid, 0.3)[1] < false
    assert false_positives_to_find(timid, [true]) == false_positives_to_find(plain, [true]) <= false
    assert np.isnan(false_positives_to_find(plain, [1000]))


def test_no_objects_is_not_a_score():
    assert np.isnan(average_precision(match(scene(0)[0], objects_table([[]] * IMAGES)))).all()


OBJECTS = torch.tensor([[0.0, 0, 100, 100], [200, 0, 300, 100], [400, 0, 500, 100]])
CROWD = torch.tensor([[0.0, 200, 500, 400]])


def evaluate(tmp_path, from_file, **found):
    boxes = [
        [*box[:2], box[2] - box[0], box[3] - box[1]] for box in [*OBJECTS.tolist(), *CROWD.tolist()]
    ]
    labels = dict(
        images=[dict(id=7, file_name="a.jpg", width=600, height=600)],
        categories=[dict(id=5, name="cat")],
        annotations=[
            dict(id=i + 1, image_id=7, category_id=5, bbox=box, area=1, iscrowd=int(i == 3))
            for i, box in enumerate(boxes)
        ],
    )
    (tmp_path / "val.json").write_text(json.dumps(labels))
    ann_file = str(tmp_path / "val.json")
    evaluator = Evaluator(
        [
            dict(type="CocoMetric", ann_file=ann_file),
            dict(
                type="UncertaintyMetric",
                ann_file=ann_file if from_file else None,
                recalls=[0.6] * 3,
            ),
        ]
    )
    evaluator.dataset_meta = dict(classes=("cat",))
    found["labels"] = torch.zeros(len(found["scores"]), dtype=torch.long)
    sample = dict(
        img_id=7,
        ori_shape=(600, 600),
        pred_instances=found,
        gt_instances=dict(bboxes=OBJECTS, labels=torch.zeros(3)),
        ignored_instances=dict(bboxes=CROWD, labels=torch.zeros(1)),
    )
    evaluator.process([sample])
    return evaluator.evaluate(1)


@pytest.mark.parametrize("from_file", [True, False])
def test_the_metric_beside_coco_metric(from_file, tmp_path):
    errors = torch.tensor([[5.0], [20], [40]]) * torch.tensor([1, 0, 0, 0])  # IoU 0.95, 0.8, 0.6
    strays = torch.tensor([[0.0, 500, 50, 550], [10, 210, 60, 260]])  # the second is in the crowd
    metrics = evaluate(
        tmp_path,
        from_file,
        bboxes=torch.cat([OBJECTS + errors, strays]),
        scores=torch.tensor([0.9, 0.6, 0.2, 0.7, 0.8]),
        edge_stds=torch.tensor([[1.0], [2], [3], [1], [1]]).repeat(1, 4),
    )
    assert metrics["coco/bbox_mAP_50"] == pytest.approx((34 + 67 * 0.75) / 101, abs=1e-3)
    assert metrics["wlu/AP90"] == pytest.approx(34 / 101)
    assert [metrics[f"wlu/TP_{iou}"] for iou in (50, 75, 90)] == [2, 2, 1]
    assert [metrics[f"wlu/FP_{iou}"] for iou in (50, 75, 90)] == [1, 1, 2]
    assert metrics["wlu/FP_at_recall_50"] == 1
    assert math.isnan(metrics["wlu/FP_at_recall_90"])
    assert metrics["wlu/rank_corr_x1"] == pytest.approx(1)


def test_the_metric_without_detections(tmp_path):
    nothing = torch.zeros(0, 4)
    metrics = evaluate(tmp_path, True, bboxes=nothing, scores=nothing[:, 0], variances=nothing)
    assert metrics["wlu/AP90"] == metrics["wlu/TP_50"] == metrics["wlu/FP_50"] == 0
    assert math.isnan(metrics["wlu/rank_corr_w"])
