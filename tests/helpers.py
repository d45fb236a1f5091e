"""Builders and slow, obvious references that several test files share."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from mmdet.apis import inference_detector, init_detector
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.structures import InstanceData

import wlu_mmdet
from wlu_mmdet.core.calibration.calibrator import Calibrator
from wlu_mmdet.core.calibration.examples import Examples
from wlu_mmdet.core.calibration.ranking import fit_ranker
from wlu_mmdet.core.labelled import LabelledBoxes
from wlu_mmdet.core.table import BoxTable
from wlu_mmdet.models.plan import Plan
from wlu_mmdet.models.sources import Batch
from wlu_mmdet.postprocess.pipeline import PostProcessor

ROOT = Path(__file__).parents[1]

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def load_config(name, **overrides):
    cfg = Config.fromfile(wlu_mmdet.config(name))
    cfg.merge_from_dict(overrides)
    return cfg


def build_model(name="yolo_wlu_tiny_bccd", **overrides):
    """Build a shipped config's model. Overrides are dotted keys below ``model``."""
    cfg = load_config(name, **{f"model.{key}": value for key, value in overrides.items()})
    model = MODELS.build(cfg.model)
    model.bbox_head.init_weights()
    return model


def open_model(folder, **options):
    """Open what a verb wrote, as MMDetection's users do."""
    return init_detector(
        folder / "config.py", str(folder / "model.pth"), device="cpu", cfg_options=options
    )


def detect(model, demo_dir):
    return inference_detector(model, str(demo_dir / "scenes" / "val" / "0001.png")).pred_instances


def instances(boxes, scores=None, labels=None, **fields):
    boxes = torch.as_tensor(boxes, dtype=torch.float32).reshape(-1, 4)
    labels = torch.zeros(len(boxes)) if labels is None else torch.as_tensor(labels)
    if scores is not None:
        fields["scores"] = torch.as_tensor(scores, dtype=torch.float32)
    return InstanceData(bboxes=boxes, labels=labels.long(), **fields)


def sample(boxes=(), labels=None, shape=(64, 96)):
    meta = dict(img_shape=shape, ori_shape=shape, scale_factor=(1.0, 1.0))
    return DetDataSample(metainfo=meta, gt_instances=instances(boxes, labels=labels))


def clustered(count, classes=3, extent=200.0, seed=0):
    """Random candidates that crowd around a few objects, as a detector's do."""
    rng = torch.Generator().manual_seed(seed)
    objects = max(count // 10, 1)
    corners = (torch.rand(objects, 2, generator=rng) - 0.2) * extent
    truth = torch.cat([corners, corners + 10 + 40 * torch.rand(objects, 2, generator=rng)], dim=1)
    owner = torch.randint(objects, (count,), generator=rng)
    return instances(
        truth[owner] + 8 * (torch.rand(count, 4, generator=rng) - 0.5),
        torch.rand(count, generator=rng),
        torch.randint(classes, (objects, 2), generator=rng)[owner, torch.arange(count) % 2],
        index=torch.arange(count),
    )


def iou(a, b):
    width = max(0.0, min(a[2], b[2]) - max(a[0], b[0]))
    height = max(0.0, min(a[3], b[3]) - max(a[1], b[1]))
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - width * height
    return width * height / union if union else 0.0


def scene_options(scenes):
    """Overrides that point any shipped config at generated scenes."""
    options = {"model.bbox_head.num_classes": 2}
    for stage, split in (("train", "train"), ("val", "val"), ("test", "val")):
        options[f"{stage}_dataloader.num_workers"] = 0
        options[f"{stage}_dataloader.dataset.data_root"] = str(scenes)
        options[f"{stage}_dataloader.dataset.ann_file"] = f"{split}.json"
        options[f"{stage}_dataloader.dataset.data_prefix.img"] = "."
        options[f"{stage}_dataloader.dataset.metainfo.classes"] = ["warm", "cool"]
    for stage in ("val", "test"):
        options[f"{stage}_evaluator.ann_file"] = str(scenes / "val.json")
    return options


def cfg_options(options):
    return [
        "--cfg-options",
        *(f"{key}={value}".replace(", ", ",") for key, value in options.items()),
    ]


def run(*args, cwd, python=sys.executable, succeeds=True, **env):
    """Run Python in a fresh process, and return all that it printed."""
    done = subprocess.run(
        [python, *map(str, args)],
        cwd=cwd,
        env={**os.environ, **env},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    assert (done.returncode == 0) == succeeds, done.stdout[-12000:]
    return done.stdout


class Recorder(Hook):
    def __init__(self):
        self.shapes, self.losses, self.images = [], [], []

    def before_train(self, runner):
        runner.model.backbone.register_forward_pre_hook(self.record_shape)

    def record_shape(self, module, inputs):
        if module.training:
            self.shapes.append(tuple(inputs[0].shape[-2:]))

    def after_train_iter(self, runner, batch_idx, data_batch, outputs):
        self.losses.append(outputs["loss"].item())
        self.images += [sample.img_id for sample in data_batch["data_samples"]]


def recorded_training(cfg):
    runner, recorder = wlu_mmdet.WLURunner.from_cfg(cfg), Recorder()
    runner.register_hook(recorder)
    runner.train()
    return runner, recorder


@torch.no_grad()
def stand_in_calibrator(model, images):
    """A calibrator that takes the model's own detections for objects."""
    batch = Batch.of(images[:1].repeat(3, 1, 1, 1), [sample() for _ in range(3)])
    detections = model.wlu_plan().detect(model, batch).replace(others=())
    own = detections.numpy()
    objects = own.replace(bboxes=own.bboxes + 0.01, crowd=own.labels < 0, areas=own.scores)
    examples = Examples.of(LabelledBoxes(detections, batch.sizes, objects))
    return Calibrator(level=0.5).fit_ranking(fit_ranker(examples))


def table(**columns):
    return BoxTable(**{"scores": None, **columns})


def plain_plan(calibrator=None, **keys):
    """A plan for candidates that come from no detector."""
    return Plan(None, PostProcessor(**keys), calibrator)
