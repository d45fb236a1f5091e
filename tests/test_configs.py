import math
import os

import pytest
import torch
from helpers import ROOT, Recorder, load_config, needs_cuda, recorded_training, scene_options
from mmdet.registry import MODELS
from mmengine.optim import build_optim_wrapper

import wlu_mmdet
from wlu_mmdet import WLURunner
from wlu_mmdet.datasets.pipelines import innermost

pytestmark = pytest.mark.slow

NAMES = sorted(path.stem for path in (ROOT / "configs").rglob("*.py"))
WHOLE = [name for name in NAMES if name != "stock_r18_deeppcb"]  # which has no head yet
ABLATION = {
    "yolov3_d53_416": ("YOLOV3Head", "MSELoss", False, "nms"),
    "yolov3_d53_416_mnms": ("YOLOV3Head", "MSELoss", False, "MNMS"),
    "yolo_wlu_d53_416_loss": ("GaussianYOLOV3Head", "NLLTanhLoss", False, "nms"),
    "yolo_wlu_d53_416_loss_score": ("GaussianYOLOV3Head", "NLLTanhLoss", True, "nms"),
    "yolo_wlu_d53_416_loss_mnms": ("GaussianYOLOV3Head", "NLLTanhLoss", False, "MNMS"),
    "yolo_wlu_d53_416": ("GaussianYOLOV3Head", "NLLTanhLoss", True, "MNMS"),
}


def count_parameters(name):
    with torch.device("meta"):
        return sum(p.numel() for p in MODELS.build(load_config(name).model).parameters())


def test_base_names_are_unique_because_mim_finds_configs_by_them():
    assert len(set(NAMES)) == len(NAMES)


def test_an_unknown_name_lists_the_known():
    with pytest.raises(FileNotFoundError, match="yolo_wlu_d53_416"):
        wlu_mmdet.config("nothing")


@pytest.mark.parametrize("name", WHOLE)
def test_every_model_builds_and_reads_labels_by_name(name):
    assert count_parameters(name) > 30_000
    cfg = load_config(name)
    if "paramwise_cfg" in cfg.optim_wrapper:  # which is where an optimizer can fail to build
        assert build_optim_wrapper(MODELS.build(cfg.model), cfg.optim_wrapper).param_groups
    for split in ("train", "val", "test"):
        assert innermost(cfg[f"{split}_dataloader"]).type == "WLUDataset"
    assert cfg.val_evaluator.type == cfg.test_evaluator.type == "WLUCocoMetric"


def test_the_variances_cost_21540_parameters():
    assert count_parameters("yolo_wlu_d53_416") - count_parameters("yolov3_d53_416") == 21_540


def test_the_papers_recipe():
    cfg = load_config("yolo_wlu_d53_416")
    optimizer = dict(type="SGD", lr=0.002, momentum=0.9, weight_decay=0.00048)
    assert cfg.optim_wrapper.optimizer == optimizer
    assert cfg.train_cfg.max_iters == 500_200
    assert cfg.param_scheduler[-1].milestones == [400_000, 450_000]
    assert not any(scheduler.by_epoch for scheduler in cfg.param_scheduler)
    assert cfg.total_batch.size == cfg.auto_scale_lr.base_batch_size == 64


@pytest.mark.parametrize("size", [320, 416, 608])
def test_test_sizes(size):
    cfg = load_config(f"yolo_wlu_d53_{size}")
    assert cfg.test_dataloader.dataset.pipeline[1].scale == (size, size)
    assert cfg.val_dataloader == cfg.test_dataloader


@pytest.mark.parametrize(("name", "parts"), ABLATION.items())
def test_ablation_rows_differ_in_the_method_alone(name, parts):
    row, paper = load_config(name), load_config("yolo_wlu_d53_416")
    head, test_cfg = row.model.bbox_head, row.model.test_cfg
    assert (head.type, head.loss_wh.type, bool(test_cfg.rescore), test_cfg.nms.type) == parts
    for cfg in (row, paper):
        del cfg.model.type, cfg.model.test_cfg.rescore, cfg.model.test_cfg.nms.type
        del cfg.model.bbox_head.type, cfg.model.bbox_head.loss_xy, cfg.model.bbox_head.loss_wh
    assert row.to_dict() == paper.to_dict()


@pytest.mark.parametrize(("root", "expected"), [("", "data/bccd"), ("/a b/c", "/a b/c/bccd")])
def test_bccd_follows_wlu_data(root, expected, monkeypatch):
    monkeypatch.setenv("WLU_DATA", root)
    cfg = load_config("yolo_wlu_tiny_bccd")
    assert cfg.train_dataloader.dataset.data_root == expected
    assert cfg.test_evaluator.ann_file == f"{expected}/val.json"


def test_the_papers_config_trains_resizes_resumes_and_evaluates(real_data, tmp_path):
    coco = real_data("coco_mini")
    cfg = load_config("yolo_wlu_d53_416", work_dir=str(tmp_path), randomness=dict(seed=1))
    if not os.getenv("WLU_FULL_SIZE"):  # Darknet-53 takes a minute more
        tiny = load_config("yolo_wlu_tiny").model
        cfg.model.backbone, cfg.model.neck = tiny.backbone, None
        cfg.model.bbox_head.update(in_channels=tiny.bbox_head.in_channels, out_channels=[8] * 3)
    cfg.model.backbone.init_cfg = None
    for split in ("train", "val"):
        cfg[f"{split}_dataloader"].dataset.update(
            data_root=str(coco), ann_file=f"{split}.json", data_prefix=dict(img=split), indices=8
        )
    cfg.val_evaluator.ann_file = cfg.test_evaluator.ann_file = str(coco / "val.json")
    cfg.train_dataloader.num_workers = cfg.val_dataloader.num_workers = 0
    cfg.train_dataloader.batch_size, cfg.train_cfg.max_iters = 1, 20
    _, first = recorded_training(cfg)
    assert first.shapes == [(608, 608)] * 10 + [first.shapes[10]] * 10
    assert first.shapes[10] in [(size, size) for size in range(320, 608, 32)]

    cfg.resume, cfg.train_cfg.max_iters = True, 21
    runner, second = recorded_training(cfg)
    assert (len(second.losses), runner.iter) == (1, 21)
    assert all(map(math.isfinite, first.losses + second.losses))
    assert "val/time" in runner.message_hub.log_scalars


def test_resuming_goes_on_with_the_same_images_and_loads_no_others(scenes, tmp_path):
    loaded = []
    cfg = load_config("yolo_wlu_tiny_demo", **scene_options(scenes), work_dir=str(tmp_path))
    cfg.train_cfg = dict(type="IterBasedTrainLoop", max_iters=12)
    cfg.train_dataloader.update(batch_size=2, sampler=dict(type="InfiniteSampler"))
    cfg.default_hooks.checkpoint.update(by_epoch=False, interval=10, max_keep_ckpts=-1)
    cfg.param_scheduler = None
    _, whole = recorded_training(cfg)

    cfg.resume, cfg.load_from = True, str(tmp_path / "iter_10.pth")
    cfg.randomness.seed = 99  # the checkpoint's seed must win
    runner, resumed = WLURunner.from_cfg(cfg), Recorder()
    runner.register_hook(resumed)
    runner.train_dataloader.dataset.pipeline.transforms.append(lambda x: loaded.append(1) or x)
    runner.train()
    assert resumed.images == whole.images[20:]
    assert len(loaded) == 4


@needs_cuda
def test_the_papers_config_trains_with_amp(scenes, tmp_path):
    cfg = load_config("yolo_wlu_d53_416", **scene_options(scenes), work_dir=str(tmp_path))
    cfg.model.backbone.init_cfg, cfg.train_cfg.max_iters = None, 60
    cfg.train_dataloader.batch_size = 8
    cfg.optim_wrapper.update(type="AmpOptimWrapper", loss_scale="dynamic")
    _, recorder = recorded_training(cfg)
    assert all(map(math.isfinite, recorder.losses))
    assert sum(recorder.losses[-10:]) < sum(recorder.losses[:10])
