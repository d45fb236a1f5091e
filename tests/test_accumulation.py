"""The paper's batch on any number of devices."""

import socket

import pytest
import torch
from helpers import ROOT, Recorder, load_config, recorded_training, run, scene_options
from mmdet.models import ResNet
from mmengine.runner import Runner

from wlu_mmdet import WLURunner
from wlu_mmdet.engine.configs.files import copy_config
from wlu_mmdet.engine.configs.text import config_text
from wlu_mmdet.engine.layout import to_channels_last
from wlu_mmdet.engine.safe_loading import load_file

pytestmark = pytest.mark.slow


@pytest.fixture
def cfg(scenes, tmp_path):
    """The paper's config, on a small network and small images."""
    cfg = load_config("yolo_wlu_d53_416", **scene_options(scenes), work_dir=str(tmp_path))
    tiny = load_config("yolo_wlu_tiny").model
    cfg.model.backbone, cfg.model.neck = tiny.backbone, None
    cfg.model.bbox_head.update(in_channels=tiny.bbox_head.in_channels, out_channels=[8] * 3)
    cfg.model.data_preprocessor.batch_augments[0].update(random_size_range=(64, 96), interval=2)
    steps = cfg.train_dataloader.dataset.pipeline
    cfg.train_dataloader.dataset.pipeline = [*steps[:2], steps[-1]]
    cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    cfg.train_cfg.max_iters, cfg.randomness = 3, dict(seed=0)
    return copy_config(cfg)


def test_a_step_has_64_images_one_size_and_one_clipping(cfg):
    cfg.param_scheduler = [dict(type="MultiStepLR", by_epoch=False, milestones=[2], gamma=0.1)]
    runner, seen = recorded_training(cfg)
    assert len(seen.images) == 3 * 64
    assert seen.shapes[:16] == [(128, 128)] * 16
    assert seen.shapes[16:] in ([(64, 64)] * 8, [(96, 96)] * 8)
    assert len(runner.message_hub.get_scalar("train/grad_norm").data[0]) == 3
    rates = runner.message_hub.get_scalar("train/lr").data[0]
    assert rates.tolist() == pytest.approx([0.002, 0.002, 0.0002])


@pytest.mark.parametrize(
    ("options", "images"),
    [
        ({"train_dataloader.batch_size": 8}, 8),
        ({"train_dataloader.batch_size": 3}, 3),
        ({"total_batch.size": 21}, 21),
        ({"auto_scale_lr.enable": True}, 8),
        ({"optim_wrapper.accumulative_counts": 2}, 8),
    ],
)
def test_the_users_own_batch_is_respected(options, images, cfg):
    cfg.merge_from_dict({**options, "train_cfg.max_iters": 1})
    assert len(recorded_training(cfg)[1].images) == images


@pytest.mark.parametrize(
    ("loop", "images"), [(None, 64), (dict(type="IterBasedTrainLoop", max_iters=1), 8)]
)
def test_mmengines_own_runner_trains_the_papers_config(loop, images, cfg):
    cfg.train_cfg = loop or dict(cfg.train_cfg, max_iters=1)
    cfg.train_dataloader.persistent_workers = False
    runner, recorder = Runner.from_cfg(cfg), Recorder()
    runner.register_hook(recorder)
    runner.train()
    assert len(recorder.images) == images


def test_a_config_of_release_0_2_0_still_takes_64_images(cfg):
    cfg.train_cfg = dict(type="IterBasedTrainLoop", max_iters=1)
    cfg.train_dataloader.update(batch_sampler=None, collate_fn=dict(type="pseudo_collate"))
    assert len(recorded_training(cfg)[1].images) == 64


def test_a_stage_without_a_dataloader_is_left_out(cfg):
    cfg.train_dataloader = None
    assert WLURunner.from_cfg(cfg).train_loop is None


@pytest.mark.parametrize(("channels", "converted"), [(6, False), (12, False), (16, True)])
def test_a_narrow_resnet_is_not_stored_channels_last(channels, converted):
    model = ResNet(18, stem_channels=channels, base_channels=channels)
    to_channels_last(model)
    assert model.conv1.weight.is_contiguous(memory_format=torch.channels_last) == converted
    model(torch.rand(4, 3, 320, 320))[-1].sum().backward()
    assert model.conv1.weight.grad.isfinite().all()


def test_resuming_goes_on_with_the_same_images(cfg, tmp_path):
    cfg.total_batch.size, cfg.default_hooks.checkpoint.interval = 10, 2
    _, whole = recorded_training(cfg)
    cfg.resume, cfg.load_from = True, str(tmp_path / "iter_2.pth")
    assert recorded_training(cfg)[1].images == whole.images[20:]


def test_two_processes_and_one_agree(cfg, tmp_path):
    cfg.optim_wrapper.clip_grad = None  # which would hide a wrong scale
    cfg.param_scheduler, cfg.optim_wrapper.optimizer.lr, cfg.train_cfg.max_iters = None, 1e-4, 2
    (tmp_path / "paper.py").write_text(config_text(cfg))
    one = dict(WLURunner.from_cfg(cfg).train().named_parameters())

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    output = run(
        *("-m", "torch.distributed.run", "--nproc_per_node=2", f"--master_port={port}"),
        *(ROOT / "tools" / "train.py", "paper.py", "--launcher=pytorch", "--work-dir=two"),
        cwd=tmp_path,
        CUDA_VISIBLE_DEVICES="",
        GLOO_SOCKET_IFNAME=socket.if_indextoname(1),
    )
    assert "64 images: 32 on each of 2 device(s), in 4 pass(es)" in output
    two = load_file(tmp_path / "two" / "iter_2.pth")["state_dict"]
    assert two["bbox_head.convs_pred.1.bias"][:4].abs().max() > 1e-4  # from 0
    torch.testing.assert_close(one, {name: two[name] for name in one}, atol=2e-5, rtol=1e-3)


def test_amp_runs_in_bfloat16_on_a_cpu(cfg, monkeypatch):
    monkeypatch.setattr("mmengine.device.utils.DEVICE", "cpu")
    cfg.optim_wrapper.update(type="AmpOptimWrapper", loss_scale="dynamic")
    cfg.total_batch.size, cfg.train_cfg.max_iters = 2, 1
    runner, types = WLURunner.from_cfg(cfg), []
    runner.model.backbone.register_forward_hook(lambda *args: types.append(args[2][0].dtype))
    runner.train()
    assert types == [torch.bfloat16]


def test_another_class_count_stops_before_the_first_step(cfg, tmp_path):
    cfg.model.bbox_head.num_classes = 1
    with pytest.raises(ValueError, match="num_classes is 1, but the data have 2 classes"):
        WLURunner.from_cfg(cfg).train()
    assert not list(tmp_path.glob("*.pth"))
