"""Machines whose GPU, driver, compiler and torch do not fit together."""

import runpy

import pytest
import torch
from helpers import ROOT, load_config, scene_options

from wlu_mmdet import WLURunner
from wlu_mmdet.cli import main
from wlu_mmdet.engine.devices import UnusableGpuError, require_usable_gpu


def write_program(path, prints, status=0):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\necho '{prints}'\nexit {status}\n")
    path.chmod(0o755)


@pytest.fixture
def old_driver(tmp_path, monkeypatch):
    def fail():
        raise RuntimeError("The NVIDIA driver on your system is too old (found 12020). Update it.")

    write_program(tmp_path / "bin" / "nvidia-smi", "NVIDIA A100, 535.54")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", fail)


def test_training_stops_beside_a_gpu_that_torch_cannot_use(
    old_driver, scenes, tmp_path, monkeypatch
):
    cfg = load_config("yolo_wlu_tiny_demo", **scene_options(scenes), work_dir=str(tmp_path))
    cfg.train_cfg.max_epochs = 1
    with pytest.raises(UnusableGpuError, match=r"A100, 535.*too old.*CUDA_VISIBLE_DEVICES=-1"):
        WLURunner.from_cfg(cfg).train()
    with pytest.raises(SystemExit, match="too old"):
        main(["init", str(scenes), "--out", str(tmp_path / "my.py")])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    WLURunner.from_cfg(cfg).train()
    assert (tmp_path / "epoch_1.pth").is_file()


def test_a_driver_without_a_gpu_is_no_fault(old_driver, tmp_path):
    write_program(tmp_path / "bin" / "nvidia-smi", "No devices were found", status=6)
    assert require_usable_gpu() is None


@pytest.mark.parametrize(
    ("nvcc", "target", "advice"),
    [("12.4", "cpu", "whl/cu126"), ("11.8", "cpu", "whl/cu118"), ("13.2", "cuda-9.0", "")],
)
def test_nvcc_must_have_torchs_major_version(nvcc, target, advice, tmp_path, monkeypatch, capsys):
    write_program(tmp_path / "bin" / "nvcc", f"Cuda compilation tools, release {nvcc}, V{nvcc}.1")
    monkeypatch.setattr("torch.utils.cpp_extension.CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    assert runpy.run_path(str(ROOT / "tools" / "install_mmcv.py"))["build_target"]() == target
    printed = capsys.readouterr().out
    assert advice in printed if advice else not printed
