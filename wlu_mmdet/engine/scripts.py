"""Run MMDetection's shipped scripts, with no copy of them."""

import gc
import os
import runpy
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import mmdet
import torch
from mmengine.config import Config
from mmengine.dist import is_distributed
from mmengine.registry import RUNNERS
from mmengine.runner import Runner

from ..datasets.dataset import require_label_file
from ..datasets.labels import LabelError
from ..datasets.pipelines import leaves
from .devices import UnusableGpuError
from .hooks import ClassCountError
from .runner import WLURunner

_STAGES = {"train.py": ("train", "val"), "test.py": ("test",)}
# The errors whose messages say all that a user needs, so they are shown without a traceback.
_EXPLAINED = (
    ClassCountError,
    FileExistsError,
    FileNotFoundError,
    FloatingPointError,
    LabelError,
    UnusableGpuError,
)


def run_mmdet_script(name: str) -> None:
    """Run ``train.py`` or ``test.py``, with ``WLURunner`` if the config names no other runner."""

    def build_runner(cfg: Config) -> Runner:
        _require_label_files(cfg, _STAGES[name])  # before the runner logs 600 lines of config
        return RUNNERS.build(cfg) if "runner_type" in cfg else WLURunner.from_cfg(cfg)

    main = runpy.run_path(str(Path(mmdet.__file__).parent / ".mim" / "tools" / name))["main"]
    builder = SimpleNamespace(from_cfg=build_runner, build=build_runner)
    main.__globals__.update(Runner=builder, RUNNERS=builder)  # in this run's copy of the script
    try:
        main()
    except _EXPLAINED as error:
        if int(os.getenv("LOCAL_RANK", "0")):
            time.sleep(10)  # if the first process has the same error, it ends the job and says so
        sys.exit(f"Error: {error}")
    if is_distributed():
        # gloo aborts the process if one of its threads frees a tensor while Python shuts down.
        # Those threads end with the process group, which lives as long as the runner's model.
        gc.collect()
        torch.distributed.destroy_process_group()


def _require_label_files(cfg: Config, stages: tuple[str, ...]) -> None:
    for loader in filter(None, (cfg.get(f"{stage}_dataloader") for stage in stages)):
        for dataset in leaves(loader):
            root, file = dataset.get("data_root") or "", dataset.get("ann_file", "")
            is_local = "://" not in f"{root}{file}" and not dataset.get("backend_args")
            if dataset.get("type") in ("WLUDataset", "CocoDataset") and is_local:
                require_label_file(Path(root, file))
