"""A run that dies at any moment leaves a checkpoint to resume from."""

import pytest
import torch
from helpers import load_config, scene_options
from mmengine.config import Config
from mmengine.hooks import Hook

from wlu_mmdet import WLURunner
from wlu_mmdet.cli import main
from wlu_mmdet.settings.files import copy_config
from wlu_mmdet.workflows import demo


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
