"""A run that dies at any moment leaves a checkpoint to resume from."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import load_config, scene_options
from mmengine.config import Config
from mmengine.hooks import Hook

from wlu_mmdet import WLURunner
from wlu_mmdet.cli import main
from wlu_mmdet.core.files import write_text
from wlu_mmdet.engine.checkpoints import latest_checkpoint
from wlu_mmdet.engine.configs.files import copy_config
from wlu_mmdet.engine.safe_loading import load_file
from wlu_mmdet.experiments import demo

pytestmark = pytest.mark.slow


@pytest.fixture
def cfg(scenes, tmp_path):
    cfg = load_config("yolo_wlu_tiny_demo", **scene_options(scenes), work_dir=str(tmp_path))
    cfg.train_cfg.max_epochs = 3
    cfg.default_hooks.checkpoint.update(interval=1, max_keep_ckpts=1)
    cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    return copy_config(cfg)


def resumed_epoch(cfg):
    cfg.resume = True
    runner = WLURunner.from_cfg(cfg)
    runner.load_or_resume()
    return runner.epoch


def test_killed_while_saving(cfg, tmp_path, monkeypatch):
    def dies_halfway(checkpoint, path, **_):
        torch.save(checkpoint, path)
        if checkpoint["meta"]["epoch"] == 2:
            with open(path, "r+b") as file:  # noqa: PTH123
                file.truncate(1000)
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("mmengine.runner.runner.save_checkpoint", dies_halfway)
        with pytest.raises(KeyboardInterrupt):
            WLURunner.from_cfg(cfg).train()
    assert [file.name for file in tmp_path.glob("*.pth")] == ["epoch_1.pth"]

    (tmp_path / "last_checkpoint").write_text("")  # as a kill while writing it leaves it
    assert resumed_epoch(cfg) == 1
    WLURunner.from_cfg(cfg).train()
    assert [file.name for file in tmp_path.glob("*.pth")] == ["epoch_3.pth"]


@pytest.mark.parametrize(("iteration", "what"), [(2, "The loss"), (3, "The weights")])
def test_divergence_ends_the_run_and_keeps_the_last_good_checkpoint(iteration, what, cfg):
    class Poison(Hook):
        def after_train_iter(self, runner, **_):
            if runner.iter == iteration:
                runner.model.bbox_head.convs_pred[0].bias.data.fill_(torch.nan)

    runner = WLURunner.from_cfg(cfg)
    runner.register_hook(Poison())
    with pytest.raises(FloatingPointError, match=rf"{what} stopped being finite.*epoch_1\.pth"):
        runner.train()
    assert resumed_epoch(cfg) == 1


def test_resuming_a_fine_tune_that_saved_nothing_starts_from_its_weights(cfg, tmp_path):
    weights = WLURunner.from_cfg(cfg).model.state_dict()
    weights["bbox_head.convs_pred.0.bias"].fill_(7)
    torch.save(weights, tmp_path / "start.pt")
    cfg.load_from = str(tmp_path / "start.pt")
    (tmp_path / "tune.py").write_text(cfg.pretty_text)
    cfg = Config.fromfile(tmp_path / "tune.py", format_python_code=False)
    cfg.resume, cfg.load_from, cfg.work_dir = True, None, str(tmp_path / "work")  # as --resume does
    runner = WLURunner.from_cfg(cfg)
    runner.load_or_resume()
    assert (runner.model.bbox_head.convs_pred[0].bias == 7).all()


def test_a_second_run_does_not_replace_the_first(cfg, tmp_path):
    cfg.train_cfg.max_epochs = 1
    WLURunner.from_cfg(cfg).train()
    first = (tmp_path / "epoch_1.pth").read_bytes()
    with pytest.raises(FileExistsError, match=r"epoch_1\.pth is from an earlier run.*--resume"):
        WLURunner.from_cfg(cfg).train()
    assert (tmp_path / "epoch_1.pth").read_bytes() == first
    cfg.overwrite = True
    WLURunner.from_cfg(cfg).train()
    assert (tmp_path / "epoch_1.pth").read_bytes() != first


class Dies(Hook):
    def __init__(self, epoch):
        self.epoch = epoch

    def before_train_iter(self, runner, **_):
        if runner.epoch == self.epoch:
            raise KeyboardInterrupt


def train_until(epoch, cfg):
    runner = WLURunner.from_cfg(cfg)
    runner.register_hook(Dies(epoch))
    with pytest.raises(KeyboardInterrupt):
        runner.train()


@pytest.mark.parametrize("pointer", ["iter_10.pth", "iter_5.pth", ""])
def test_a_copied_folder_resumes_from_its_own_highest_step(pointer, tmp_path):
    (tmp_path / "run").mkdir()
    for name in ("iter_10.pth", "iter_5.pth", "best_mAP_iter_15.pth"):
        (tmp_path / "run" / name).touch()
    (tmp_path / "run" / "last_checkpoint").write_text(pointer and str(tmp_path / "run" / pointer))
    copy = shutil.copytree(tmp_path / "run", tmp_path / "copy")
    os.utime(copy / "iter_10.pth", (0, 0))
    assert latest_checkpoint(copy) == str(copy / "iter_10.pth")


def test_epochs_and_iterations_are_compared_by_their_steps(tmp_path):
    torch.save(dict(meta=dict(iter=50)), tmp_path / "iter_50.pth")
    torch.save(dict(meta=dict(iter=80)), tmp_path / "epoch_2.pth")
    assert latest_checkpoint(tmp_path) == str(tmp_path / "epoch_2.pth")


@pytest.mark.parametrize("saved", [0, 1])
def test_a_run_that_replaced_another_never_resumes_it(saved, cfg, tmp_path):
    WLURunner.from_cfg(cfg).train()
    old = (tmp_path / "epoch_3.pth").read_bytes()
    cfg.overwrite, cfg.load_from = True, str(tmp_path / "epoch_3.pth")
    train_until(saved, cfg)
    cfg.load_from = None
    assert resumed_epoch(cfg) == saved
    assert (tmp_path / "replaced" / "epoch_3.pth").read_bytes() == old


def test_a_run_that_went_back_resumes_from_its_own_checkpoint(cfg, tmp_path):
    cfg.default_hooks.checkpoint.max_keep_ckpts = -1
    WLURunner.from_cfg(cfg).train()
    cfg.resume, cfg.load_from = True, str(tmp_path / "epoch_1.pth")
    train_until(2, cfg)
    cfg.load_from = None
    assert resumed_epoch(cfg) == 2


@pytest.mark.parametrize(("overflows", "survives"), [({1, 3, 4}, True), (range(2, 99), False)])
def test_mixed_precision_skips_a_bad_step_unless_it_persists(overflows, survives, cfg, tmp_path):
    cfg.optim_wrapper.update(type="AmpOptimWrapper", loss_scale="dynamic")
    cfg.train_dataloader.batch_size, cfg.train_cfg.max_epochs = 1, 1
    runner = WLURunner.from_cfg(cfg)
    runner.model.backbone.register_forward_pre_hook(
        lambda _, inputs: inputs[0] * (torch.inf if runner.iter in overflows else 1)
    )
    if survives:
        runner.train()
        state = load_file(tmp_path / "epoch_1.pth")["state_dict"]
        assert all(value.isfinite().all() for value in state.values())
    else:
        with pytest.raises(FloatingPointError, match="loss stopped being finite at iteration 3"):
            runner.train()
        assert runner.iter == 11


@pytest.mark.parametrize("job", ["training", "another write"])
def test_the_scratch_file_of_a_killed_process_is_removed(job, cfg, tmp_path):
    ended = subprocess.Popen([sys.executable, "-c", ""])
    ended.wait()
    names = [f".partial-{ended.pid}.pth", f".partial-{os.getppid()}.pth", ".partial-notes.txt"]
    for name in names:
        (tmp_path / name).touch()
    if job == "training":
        train_until(0, cfg)
    else:
        write_text(tmp_path / "results.json", "{}")
    assert {file.name for file in tmp_path.glob(".partial-*")} == set(names[1:])


def test_a_runs_dumped_config_keeps_class_names_as_text(cfg, tmp_path):
    cfg.classes = ("{{$HOME:x}}", "\\{{{ fileDirname }}")
    WLURunner.from_cfg(cfg)
    (dumped,) = tmp_path.glob("*.py")
    assert Config.fromfile(dumped).classes == cfg.classes


def test_the_demo_replaces_only_what_it_wrote(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "_run", lambda out: (out / "model.pth").write_text("the demo's"))
    (tmp_path / "scenes").mkdir()
    demo.demo(tmp_path)
    demo.demo(tmp_path)
    (tmp_path / "model.pth").write_text("the user's")
    with pytest.raises(FileExistsError, match=r"model\.pth exists"):
        demo.demo(tmp_path)
    assert (tmp_path / "model.pth").read_text() == "the user's"


def test_the_benchmark_keeps_earlier_results(tmp_path):
    (tmp_path / "times.json").write_text("earlier")
    with pytest.raises(SystemExit, match="--overwrite"):
        main(["benchmark", "--json", str(tmp_path / "times.json")])
