"""On a GPU, these calls wait for the device. Their number must not grow with the input."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from helpers import build_model, clustered, sample, stand_in_calibrator
from torch.overrides import TorchFunctionMode

from wlu_mmdet.models.sources import Batch
from wlu_mmdet.postprocess.nms import cpu, gpu

pytestmark = pytest.mark.slow

TO_HOST = {
    "item",
    "tolist",
    "numpy",
    "cpu",
    "equal",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
}
DATA_DEPENDENT_SHAPE = {"nonzero", "masked_select", "unique", "repeat_interleave", "bincount"}
FROM_HOST = {"tensor", "new_tensor", "as_tensor"}


class Waits(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        indices = args[1] if name in ("__getitem__", "__setitem__") else ()
        indices = indices if isinstance(indices, tuple) else (indices,)
        masked = any(getattr(index, "dtype", None) == torch.bool for index in indices)
        if masked or name in TO_HOST | DATA_DEPENDENT_SHAPE | FROM_HOST:
            self.calls[name] += 1
        return func(*args, **(kwargs or {}))


def waits(job):
    job()  # fills the caches
    with Waits() as counter:
        job()
    return counter.calls


@pytest.fixture(autouse=True)
def _gpu_code(monkeypatch):
    def counted_nms(boxes, *args):
        boxes[0, 0].item()  # mmcv's kernel waits once, where the counter cannot see it
        return nms(boxes, *args)

    nms = gpu.nms
    monkeypatch.setattr(gpu, "nms", counted_nms)
    monkeypatch.setattr(cpu, "find_leaders", gpu.find_leaders)


def loss_waits(batch, boxes, classes, **options):
    model = build_model(**options, **{"bbox_head.num_classes": classes})
    objects = clustered(boxes, classes, extent=20.0)
    samples = [sample(objects.bboxes + 14, objects.labels)] * batch
    return waits(lambda: model.loss(torch.randn(batch, 3, 64, 96), samples))


def prediction_waits(batch, nms_pre, classes):
    test_cfg = {"test_cfg.score_thr": 0, "test_cfg.final_score_thr": 0, "test_cfg.nms_pre": nms_pre}
    model = build_model(type="WLUDetector", **test_cfg, **{"bbox_head.num_classes": classes}).eval()
    images, samples = torch.randn(batch, 3, 64, 96), [sample() for _ in range(batch)]
    plan = replace(model.wlu_plan(), calibrator=stand_in_calibrator(model, images))
    with torch.no_grad():
        counts = waits(lambda: plan.predict(model, Batch.of(images, samples)))
    assert len(samples[-1].pred_instances.edge_intervals)
    return counts


def test_training():
    few = loss_waits(2, 1, 2)
    assert few == loss_waits(16, 100, 80)
    assert 0 < few.total() <= 15


def test_prediction():
    few = prediction_waits(1, 10, 2)
    assert few == prediction_waits(16, 1000, 80)
    assert 0 < few.total() <= 20


def test_the_counter_sees_the_stock_heads_waits_grow():
    few, many = (loss_waits(2, boxes, 2, name="yolov3_tiny_bccd").total() for boxes in (1, 50))
    assert many > few + 100
