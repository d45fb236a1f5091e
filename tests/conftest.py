import os
from pathlib import Path

import pytest
import torch
from helpers import ROOT, needs_cuda
from mmengine.registry import init_default_scope

from wlu_mmdet.data.scenes import write_scenes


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
        folder = Path(os.getenv("WLU_DATA") or ROOT.parent / "shared" / "data").resolve() / name
        if not folder.is_dir():
            pytest.skip(f"needs {name} in the folder that WLU_DATA names")
        return folder

    return find


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    write_scenes(folder, "train", 16, seed=0)
    write_scenes(folder, "val", 5, seed=1)
    return folder
