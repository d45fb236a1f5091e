import json
import os
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from helpers import needs_cuda
from mmengine.registry import init_default_scope
from PIL import Image

from wlu_mmdet.experiments.demo import demo
from wlu_mmdet.experiments.scenes import write_scenes

pytest.register_assert_rewrite("label_helpers")


def pytest_collection_modifyitems(items):
    for item in items:
        if {"demo_dir", "real_data"} & set(getattr(item, "fixturenames", ())):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def _seeded_in_mmdet_scope():
    init_default_scope("mmdet")
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def real_data():
    """Look up a folder of real data, or skip the test."""

    def find(name):
        root = os.getenv("WLU_DATA")
        if not (root and (folder := Path(root, name).resolve()).is_dir()):
            pytest.skip(f"needs {name} in the folder that WLU_DATA names")
        return folder

    return find


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    write_scenes(folder, "train", 16, seed=0)
    write_scenes(folder, "val", 5, seed=1)
    return folder


@pytest.fixture(scope="session")
def demo_dir(tmp_path_factory):
    """What `wlu demo` writes: a trained, calibrated model and its data. Workers share one."""
    shared = tmp_path_factory.getbasetemp()
    folder = (shared.parent if os.getenv("PYTEST_XDIST_WORKER") else shared) / "demo"
    folder = Path(os.getenv("WLU_DEMO") or folder)  # to keep it from one run to the next
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            result = demo(folder)
            (folder / "result.json").write_text(json.dumps(vars(result), default=str))
    return folder


@pytest.fixture
def folder(tmp_path):
    """A folder with the image that `label_helpers` describes."""
    Image.new("RGB", (128, 96)).save(tmp_path / "a.jpg")
    return tmp_path
