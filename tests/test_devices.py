"""Run as a script, this file does every job on the stand-in device."""

import json
import pickle
import sys
from pathlib import Path

import mmengine.device.utils
import pytest
import torch
from helpers import load_config, run, scene_options

from wlu_mmdet import Predictor, WLURunner
from wlu_mmdet.cli import main
from wlu_mmdet.engine.safe_loading import load_file

pytestmark = pytest.mark.slow


def every_job(demo, like_apple):
    import standin_device

    from wlu_mmdet.core.calibration import ensemble

    standin_device.install(like_apple)
    ensemble._STEPS = 50
    options = scene_options(demo / "scenes") | {"work_dir": "work", "train_cfg.max_epochs": 1}
    options |= {"train_dataloader.dataset.indices": 16, "val_dataloader.dataset.indices": 8}
    cfg = load_config("yolo_wlu_tiny_demo", **options, load_from=str(demo / "model.pth"))
    WLURunner.from_cfg(cfg).train()
    cfg.resume, cfg.load_from, cfg.train_cfg.max_epochs = True, None, 2
    assert WLURunner.from_cfg(cfg).train().data_preprocessor.device.type == "standin"

    model = [str(demo / "config.py"), str(demo / "model.pth"), "--cfg-options"]
    model += [f"{split}_dataloader.dataset.indices=48" for split in ("train", "val", "calib")]
    main(["calibrate", *model, "--out", "calibrated"])
    main(["upgrade", *model, "--out", "upgraded", "--flip"])
    main(["predict", "upgraded/model.pth", str(demo / "scenes/val/0001.png"), "--out", "out"])


@pytest.mark.skipif(torch.__version__ < "2.10", reason="needs torch's Python backends")
@pytest.mark.parametrize("kind", ["cuda", "apple"])
def test_every_job_runs_on_a_standin_for(kind, demo_dir, tmp_path):
    run(__file__, demo_dir, kind, cwd=tmp_path)
    (image,) = json.loads((tmp_path / "out" / "predictions.json").read_text())["images"]
    on_cpu = Predictor(tmp_path / "upgraded" / "model.pth", device="cpu")(image["path"])
    intervals = torch.tensor([each["edge_intervals"] for each in image["detections"]])
    assert len(intervals)
    torch.testing.assert_close(
        intervals, on_cpu.edge_intervals[: len(intervals)], atol=0.01, rtol=0
    )


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("CUDA out of memory. Tried to allocate 20.00 MiB"),
        RuntimeError("CUDA error: unspecified launch failure"),
        MemoryError(),
    ],
)
def test_a_device_error_is_not_blamed_on_the_checkpoint(error, tmp_path, monkeypatch):
    (tmp_path / "model.pth").write_bytes(b"PK\3\4 cut short")
    with pytest.raises(pickle.UnpicklingError, match="damaged"):
        load_file(tmp_path / "model.pth")

    def fail(*_, **__):
        raise error

    monkeypatch.setattr(torch, "load", fail)
    with pytest.raises(type(error)) as raised:
        load_file(tmp_path / "model.pth", "cuda")
    assert raised.value is error


@pytest.mark.parametrize(
    "verb",
    ["demo", "calibrate c m", "upgrade c m", "predict m i", "ablate c", "export m", "benchmark"],
)
def test_every_verb_that_runs_a_model_takes_a_device(verb):
    out = [] if verb == "benchmark" else ["--out", "out"]
    with pytest.raises(SystemExit, match="device 'cuda:99' cannot be used here"):
        main([*verb.split(), *out, "--device", "cuda:99"])


def test_the_cpu_is_used_on_request_where_there_is_a_gpu(demo_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(mmengine.device.utils, "DEVICE", "cuda")
    model = [str(demo_dir / "config.py"), str(demo_dir / "model.pth")]
    main(["calibrate", *model, "--out", str(tmp_path), "--device", "cpu"])
    assert "edge_intervals" in Predictor(tmp_path / "model.pth")(demo_dir / "scenes/val/0001.png")


if __name__ == "__main__":
    every_job(Path(sys.argv[1]), like_apple=sys.argv[2] == "apple")
