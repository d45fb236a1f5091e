import collections
import functools
import http.server
import json
import os
import pickle
import threading

import pytest
import torch
from helpers import build_model, load_config, sample, scene_options
from mmdet.apis import inference_detector, init_detector
from mmengine.config import ConfigDict
from mmengine.logging import HistoryBuffer
from mmengine.runner import CheckpointLoader, load_checkpoint

from wlu_mmdet import WLURunner
from wlu_mmdet.engine.safe_loading import load_file

pytestmark = pytest.mark.slow

STOCK = "yolov3_tiny_bccd"


def predict(model):
    return model.eval().predict(torch.randn(1, 3, 64, 96), [sample()])[0].pred_instances


def train_a_step(model):
    losses = model.train().loss(torch.randn(2, 3, 64, 96), [sample([[10, 10, 24, 27]])] * 2)
    model.parse_losses(losses)[0].backward()
    torch.optim.SGD(model.parameters(), lr=1e-5).step()


def reloaded(source, target, tmp_path):
    torch.save(dict(state_dict=source.state_dict()), tmp_path / "model.pth")
    load_checkpoint(target, str(tmp_path / "model.pth"))
    return target


def test_a_stock_checkpoint_lacks_only_the_variances():
    model = build_model()
    missing, unexpected = model.load_state_dict(build_model(STOCK).state_dict(), strict=False)
    assert not unexpected
    assert {key.split(".")[1] for key in missing} == {"convs_variance"}


def test_untrained_variances_are_refused_until_training(tmp_path):
    model = reloaded(build_model(STOCK), build_model(), tmp_path)
    with pytest.raises(RuntimeError, match=r"It lacks bbox_head\.convs_variance"):
        predict(model)
    train_a_step(model)
    assert "variances" in predict(reloaded(model, build_model(), tmp_path))


@pytest.mark.parametrize(
    "options", [{}, dict(name=STOCK, type="WLUDetector")], ids=["gaussian", "stock"]
)
def test_another_class_count_is_refused_until_training(options, tmp_path):
    source = build_model(**options, **{"bbox_head.num_classes": 80})
    model = reloaded(source, build_model(**options), tmp_path)
    with pytest.raises(RuntimeError, match=r"(?s)another shape.*255.*24.*number of classes"):
        predict(model)
    train_a_step(model)
    assert "bboxes" in predict(model)


def test_loading_a_backbone_leaves_the_head_alone():
    model = build_model()
    before = {key: value.clone() for key, value in model.bbox_head.state_dict().items()}
    model.load_state_dict(model.backbone.state_dict(prefix="backbone."), strict=False)
    torch.testing.assert_close(dict(model.bbox_head.state_dict()), before)


def test_resume_and_init_detector_read_mmengines_checkpoints(scenes, tmp_path):
    cfg = load_config("yolo_wlu_tiny_demo", **scene_options(scenes), work_dir=str(tmp_path))
    cfg.model.test_cfg.update(score_thr=0, conf_thr=0, final_score_thr=0)
    cfg.train_cfg.max_epochs = 1
    WLURunner.from_cfg(cfg).train()

    checkpoint = load_file(tmp_path / "epoch_1.pth")
    checkpoint["meta"]["config"] = f"open({str(tmp_path / 'ran')!r}, 'w')"
    torch.save(checkpoint, tmp_path / "epoch_1.pth")
    cfg.train_cfg.max_epochs, cfg.resume = 2, True
    runner = WLURunner.from_cfg(cfg)
    runner.train()
    assert len(runner.message_hub.get_scalar("train/loss").data[0]) == runner.iter == 4
    assert not (tmp_path / "ran").exists()

    model = init_detector(cfg, str(tmp_path / "epoch_2.pth"), device="cpu")
    found = inference_detector(model, str(scenes / "val" / "0001.png")).pred_instances
    assert found.edge_stds.shape == found.variances.shape == (100, 4)


class Calls:
    def __init__(self, function, *args):
        self.call = (function, args)

    def __reduce__(self):
        return self.call


@pytest.fixture
def served(tmp_path, monkeypatch):
    """Serve ``tmp_path`` on loopback."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("by_url", [False, True])
def test_loading_runs_no_code(by_url, tmp_path, served):
    folder = served if by_url else tmp_path
    torch.save(dict(log=HistoryBuffer([2.0], [1])), tmp_path / "good.pth")
    torch.save(Calls(os.mkdir, str(tmp_path / "ran")), tmp_path / "call.pth")
    torch.save(Calls(getattr, HistoryBuffer, "__init__"), tmp_path / "getattr.pth")
    assert CheckpointLoader.load_checkpoint(f"{folder}/good.pth")["log"].current() == 2
    for name in ("call", "getattr"):
        with pytest.raises(pickle.UnpicklingError):
            CheckpointLoader.load_checkpoint(f"{folder}/{name}.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("scheme", ["open-mmlab", "mmcls", "torchvision"])
def test_named_checkpoints_run_no_code(scheme, tmp_path, served, monkeypatch):
    torch.save(dict(state_dict={"backbone.a": torch.ones(1)}), tmp_path / "good.pth")
    torch.save(Calls(os.mkdir, str(tmp_path / "ran")), tmp_path / "bad.pth")
    urls = {name: f"{served}/{name}.pth" for name in ("good", "bad")}
    for table in ("external", "mmcls", "torchvision"):
        monkeypatch.setattr(f"mmengine.runner.checkpoint.get_{table}_models", lambda: urls)
    state = CheckpointLoader.load_checkpoint(f"{scheme}://good")["state_dict"]
    assert list(state) == ["a" if scheme == "mmcls" else "backbone.a"]
    with pytest.raises(pickle.UnpicklingError):
        CheckpointLoader.load_checkpoint(f"{scheme}://bad")
    assert not (tmp_path / "ran").exists()


def test_a_named_checkpoint_on_disk_runs_no_code(tmp_path, monkeypatch):
    monkeypatch.setenv("MMENGINE_HOME", str(tmp_path))
    (tmp_path / "open_mmlab.json").write_text(json.dumps(dict(mine="bad.pth")))
    torch.save(Calls(os.mkdir, str(tmp_path / "ran")), tmp_path / "bad.pth")
    with pytest.raises(pickle.UnpicklingError):
        CheckpointLoader.load_checkpoint("open-mmlab://mine")
    assert not (tmp_path / "ran").exists()


def test_other_codes_harmless_checkpoints_load(tmp_path):
    counts = collections.defaultdict(int, a=2)
    content = dict(
        cfg=ConfigDict(a=dict(b=[1])), counts=counts, lists=collections.defaultdict(list)
    )
    torch.save(content, tmp_path / "theirs.pth")
    assert CheckpointLoader.load_checkpoint(str(tmp_path / "theirs.pth")) == content


@pytest.mark.skipif(torch.__version__ < "2.6", reason="needs torch's safe globals")
def test_the_users_own_safe_globals_hold(tmp_path):
    torch.save(Calls(getattr, "text", "__doc__"), tmp_path / "theirs.pth")
    before = set(torch.serialization.get_safe_globals())
    with torch.serialization.safe_globals([getattr]):
        assert load_file(tmp_path / "theirs.pth") == torch.load(tmp_path / "theirs.pth")
    assert set(torch.serialization.get_safe_globals()) == before
    assert "builtins.getattr" not in str(before)
