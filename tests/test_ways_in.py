"""Each way to install and to start the plugin, in fresh processes outside the checkout."""

import re
import shutil
import site
import socket
import subprocess
import sys
import venv
from pathlib import Path

import mmdet
import pytest
import torch
from helpers import ROOT, cfg_options, run, scene_options

from wlu_mmdet.postprocess.nms import ops_device

pytestmark = pytest.mark.slow

# Two steps teach a model too little to pass the usual thresholds.
BRIEF = {
    "train_cfg.max_epochs": 1,
    **{f"model.test_cfg.{key}_thr": 0 for key in ("conf", "score", "final_score")},
}
MMDET_TRAIN = Path(mmdet.__file__).parent / ".mim" / "tools" / "train.py"


def mean_ap(output):
    return float(re.findall(r"coco/bbox_mAP: ([\d.]+)", output)[-1])


def install(way, folder):
    """Install a copy of the project into a new environment that borrows our dependencies."""
    source = folder / "source"
    source.mkdir()
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    for name in ("wlu_mmdet", "configs", "tools"):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=ignore)

    venv.create(folder / "env", symlinks=True)
    (packages,) = folder.glob("env/lib/*/site-packages")
    shim = "import _distutils_hack; _distutils_hack.add_shim()"  # as setuptools' own .pth does
    lines = [*site.getsitepackages(), *[shim] * (sys.version_info >= (3, 12))]
    (packages / "borrowed.pth").write_text("\n".join(lines))

    if way == "wheel":  # by way of the sdist
        run("-m", "build", "--no-isolation", "--skip-dependency-check", cwd=source)
        target = list(source.glob("dist/*.whl"))
    elif way == "git":
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init"], ["add", "."], ["commit", "-m", "test"]):
            subprocess.run(git + command, cwd=source, check=True, capture_output=True)
        target = [f"git+{source.as_uri()}"]
    else:
        target = ["--editable", source]
    python = folder / "env" / "bin" / "python"
    flags = ["--no-deps", "--no-build-isolation", "--ignore-installed"]
    run("-m", "pip", "install", *flags, *target, cwd=folder, python=python)
    if way != "editable":
        shutil.rmtree(source)
    return python


@pytest.mark.parametrize("way", ["wheel", "git", "editable"])
def test_mim_trains_and_tests(way, scenes, tmp_path):
    where = dict(cwd=tmp_path, python=install(way, tmp_path))
    options = cfg_options(scene_options(scenes) | BRIEF)
    config = "configs/yolo_wlu_tiny_demo.py"
    trained = run("-m", "mim", "train", "wlu_mmdet", config, *options, **where)
    assert re.search(rf"Training command is \S+ {tmp_path.resolve()}", trained)

    checkpoint = ["--checkpoint", "work_dirs/yolo_wlu_tiny_demo/epoch_1.pth"]
    tested = run("-m", "mim", "test", "wlu_mmdet", config, *checkpoint, *options, **where)
    assert mean_ap(tested) == mean_ap(trained)


def test_another_projects_config_trains_with_mmdetections_own_script(scenes, tmp_path):
    (tmp_path / "theirs.py").write_text(
        "_base_ = __import__('wlu_mmdet').config('yolo_wlu_tiny_demo.py')\n"
        "custom_imports = dict(imports=['json'])\n"  # replaces ours
    )
    options = cfg_options(scene_options(scenes) | BRIEF)
    trained = run(MMDET_TRAIN, "theirs.py", *options, cwd=tmp_path)
    checkpoint = "work_dirs/theirs/epoch_1.pth"
    tested = run(ROOT / "tools" / "test.py", "theirs.py", checkpoint, *options, cwd=tmp_path)
    assert mean_ap(tested) == mean_ap(trained)


def test_two_cpu_processes_on_loopback(scenes, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (tmp_path / "ours.py").write_text(
        "_base_ = __import__('wlu_mmdet').config('yolo_wlu_tiny_demo.py')\n"
        "val_evaluator = dict(_delete_=True, type='UncertaintyMetric', score_thr=0)\n"
        "custom_imports = dict(imports=['wlu_mmdet', 'list_threads'])\n"
    )
    (tmp_path / "list_threads.py").write_text(
        "import atexit, pathlib\n"
        "names = lambda: [f.read_text() for f in pathlib.Path('/proc/self/task').glob('*/comm')]\n"
        "atexit.register(lambda: print('At exit:', names()))\n"
    )
    output = run(
        *("-m", "mim", "train", "wlu_mmdet", "ours.py"),
        *("--launcher", "pytorch", "--gpus", 2, "--port", port),
        *cfg_options(scene_options(scenes) | BRIEF | {"train_dataloader.batch_size": 2}),
        cwd=tmp_path,
        CUDA_VISIBLE_DEVICES="",
        GLOO_SOCKET_IFNAME=socket.if_indextoname(1),
        PYTHONPATH=str(tmp_path),
    )
    at_exit = re.findall(r"At exit: (.*)", output)
    assert at_exit and "gloo" not in str(at_exit)  # such a thread aborts one run in several
    assert "Epoch(train) [1][4/4]" in output  # 16 images, 2 processes, 2 images each
    true, false = (float(re.findall(rf"wlu/{k}_50: ([\d.]+)", output)[-1]) for k in ("TP", "FP"))
    assert true + false == 5 * 100  # each of 5 images once, though 2 processes load 6


@pytest.mark.parametrize(
    "sabotage",
    [
        "sys.modules['mmcv'] = None",
        "sys.modules['mmcv._ext'] = None",
        "sys.modules['mmdet'] = None",
        pytest.param(
            "import mmcv; mmcv.__version__ = '2.2.0'",
            marks=pytest.mark.skipif(mmdet.__version__ >= "3.4", reason="the forks take any mmcv"),
        ),
    ],
)
def test_a_broken_mmcv_names_the_command_that_mends_it(sabotage, tmp_path):
    output = run(
        "-c",
        f"import sys; {sabotage}; from wlu_mmdet import Predictor",
        cwd=tmp_path,
        succeeds=False,
    )
    assert Path(output.split()[-1]).samefile(ROOT / "tools" / "install_mmcv.py")


@pytest.mark.parametrize("command", ["--help", "predict --help", "predict"])
def test_help_and_usage_errors_import_nothing_heavy(command, tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    (tmp_path / "numpy.py").write_text("raise SystemExit('NumPy was imported')")
    wlu = Path(sys.executable).with_name("wlu")
    output = run(wlu, *command.split(), cwd=tmp_path, succeeds="help" in command, PYTHONPATH=".")
    assert output.startswith("usage: wlu")
    assert "Traceback" not in output


def test_a_gpu_without_ops_gets_nms_on_the_cpu_and_the_command_that_mends_it(monkeypatch):
    ones = torch.ones  # mmcv has no ops for the meta device either
    monkeypatch.setattr(torch, "ones", lambda *size, device: ones(*size, device="meta"))
    with pytest.warns(match=r"(?s)no CUDA ops.*nvcc.*install_mmcv\.py"):
        assert ops_device(torch.device("cuda:99")).type == "cpu"
