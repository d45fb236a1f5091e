"""MMEngine's runner, with fixes for CPUs and for long runs."""

import copy
from pathlib import Path
from typing import Any

import torch
from mmdet.models import DetDataPreprocessor
from mmengine.config import Config, ConfigDict
from mmengine.device import get_device
from mmengine.dist import barrier, is_distributed, master_only
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import RUNNERS  # the one that MMDetection's tools look in
from mmengine.runner import BaseLoop, Runner
from torch import nn
from torch.utils.data import DataLoader

from ..core.files import remove_abandoned_files, replacing
from ..datasets.augmentation import apply_gain
from ..datasets.labels import require_same_order
from ..datasets.pipelines import leaves
from ..models import GaussianYOLOV3Head, WLUDetector
from ..models.detector import as_wlu_detector
from .checkpoints import REPLACED, latest_checkpoint, set_aside
from .configs.text import LiteralConfig
from .devices import CpuAmpOptimWrapper, require_usable_gpu
from .hooks import ClassCountHook, FiniteLossHook, divergence
from .layout import to_channels_last
from .loop import WLUTrainLoop
from .safe_loading import stored_classes

# MMEngine requires all of a stage's keys or none. Without the dataloader, we clear the others.
_STAGE_KEYS = (
    ("train_dataloader", "train_cfg", "optim_wrapper", "param_scheduler"),
    ("val_dataloader", "val_cfg", "val_evaluator"),
    ("test_dataloader", "test_cfg", "test_evaluator"),
)


def _replace_type(settings: Any, stock: str, replacement: str | type) -> Any:
    """Return ``settings``, with the type changed to ``replacement`` if it is ``stock``."""
    if isinstance(settings, dict) and settings.get("type") == stock:
        return ConfigDict({**settings, "type": replacement})
    return settings


@RUNNERS.register_module()
class WLURunner(Runner):
    """MMEngine's ``Runner`` with its bugs fixed. Select it with ``runner_type="WLURunner"``.

    It reads two extra config keys. ``overwrite=True`` lets a new run start in a work folder that
    has checkpoints. ``channels_last=True`` stores the weights in that memory format, which is
    faster on a CPU. It is the default for ``GaussianYOLOV3Head`` on a CPU.
    """

    _load_from: Any
    _resume: bool
    _has_loaded: bool

    @classmethod
    def from_cfg(cls, cfg: Any) -> Runner:
        cfg = copy.deepcopy(cfg)
        for dataloader, *others in _STAGE_KEYS:
            if cfg.get(dataloader) is None:
                cfg.update(dict.fromkeys(others))
        return super().from_cfg(cfg)

    def setup_env(self, env_cfg: dict) -> None:
        self.cfg: Config = LiteralConfig.of(self.cfg)  # before it is first dumped
        # MMEngine's launcher selects a CUDA device even where there is none.
        if self.launcher == "pytorch" and get_device() == "cpu" and not is_distributed():
            torch.distributed.init_process_group("gloo")
        super().setup_env(env_cfg)

    def build_model(self, model: nn.Module | dict) -> nn.Module:
        if isinstance(model, dict) and "data_preprocessor" in model.get("module", ()):
            # Under `--tta`, a variable of this name in a base config would replace the model's.
            model.pop("data_preprocessor", None)
        if isinstance(model, dict) and (model.get("test_cfg") or {}).get("flip"):
            model = as_wlu_detector(model)  # a stock detector would not read that key
        built = super().build_model(_replace_type(model, "DetTTAModel", "WLUTTAModel"))
        if isinstance(built, WLUDetector):
            built.cfg = self.cfg  # lets it refuse intervals at another input size
        return built

    def build_train_loop(self, loop: BaseLoop | dict) -> BaseLoop:
        loader = self._train_dataloader
        loop = _replace_type(loop, "IterBasedTrainLoop", WLUTrainLoop)
        if isinstance(loop, dict) and isinstance(loader, dict) and "total_batch" in self.cfg:
            accumulates = loop.get("type") in (WLUTrainLoop, "WLUTrainLoop")
            if loader.get("batch_size") is None and not accumulates:
                loader["batch_size"] = self.cfg.total_batch.per_pass
            if size := loader.get("batch_size"):
                self.logger.info(f"Each step takes {size * self.world_size} images.")
        model: Any = getattr(self.model, "module", self.model)
        preprocessor = model.data_preprocessor
        if (
            isinstance(loop, dict)
            and isinstance(loader, dict)
            and isinstance(loader["dataset"], dict)
        ):
            datasets = [item for item in leaves(loader) if item.get("type") == "WLUDataset"]
            if datasets and type(preprocessor) is DetDataPreprocessor:
                preprocessor.register_forward_pre_hook(apply_gain)
                for dataset in datasets:
                    dataset["defer_gain"] = True
        return super().build_train_loop(loop)

    def build_optim_wrapper(self, optim_wrapper: Any) -> Any:
        if get_device() == "cpu":
            optim_wrapper = _replace_type(optim_wrapper, "AmpOptimWrapper", CpuAmpOptimWrapper)
        return super().build_optim_wrapper(optim_wrapper)

    def build_visualizer(self, visualizer: Any = None) -> Any:
        visualizer = _replace_type(visualizer, "DetLocalVisualizer", "WLUVisualizer")
        return super().build_visualizer(visualizer)

    def wrap_model(self, model_wrapper_cfg: dict | None, model: nn.Module) -> nn.Module:
        is_gaussian_yolo = any(isinstance(item, GaussianYOLOV3Head) for item in model.children())
        if self.cfg.get("channels_last", is_gaussian_yolo and get_device() == "cpu"):
            to_channels_last(model)
        if self.distributed and get_device() == "cpu" and model_wrapper_cfg is None:
            model = revert_sync_batchnorm(model)  # SyncBatchNorm needs a GPU
            model_wrapper_cfg = dict(
                device_ids=None,  # MMEngine passes the local rank, which only a GPU model takes
                broadcast_buffers=False,
                find_unused_parameters=self.cfg.get("find_unused_parameters", False),
            )
        return super().wrap_model(model_wrapper_cfg, model)

    @staticmethod
    def build_dataloader(dataloader: DataLoader | dict, *args: Any, **kwargs: Any) -> DataLoader:
        # torch refuses `num_workers=0` beside the `persistent_workers` that configs inherit.
        if isinstance(dataloader, dict) and not dataloader.get("num_workers"):
            dataloader = {**dataloader, "persistent_workers": False}
        built = Runner.build_dataloader(dataloader, *args, **kwargs)
        getattr(built.dataset, "require_images", lambda: None)()  # fail early on missing images
        return built

    def register_default_hooks(self, hooks: dict | None = None) -> None:
        hooks = dict(hooks or {})
        checkpoint = hooks.get("checkpoint", dict(type="CheckpointHook", interval=1))
        hooks["checkpoint"] = _replace_type(checkpoint, "CheckpointHook", "SafeCheckpointHook")
        super().register_default_hooks(hooks)
        self.register_hook(FiniteLossHook())
        self.register_hook(ClassCountHook())

    @master_only
    def save_checkpoint(self, out_dir: str, filename: str, *args: Any, **kwargs: Any) -> None:
        """Save a checkpoint, atomically if the folder is local. Refuse non-finite weights."""
        if not all(value.isfinite().all() for value in self.model.state_dict().values()):
            raise divergence(self, "The weights")
        if "://" in str(out_dir):
            super().save_checkpoint(out_dir, filename, *args, **kwargs)
        else:
            with replacing(Path(out_dir, filename)) as scratch:
                super().save_checkpoint(str(scratch.parent), scratch.name, *args, **kwargs)
        self.message_hub.update_info("last_good_ckpt", f"{out_dir}/{filename}", resumed=False)

    def train(self) -> nn.Module:
        require_usable_gpu()
        self._claim_work_dir(Path(self.work_dir))
        return super().train()

    def _claim_work_dir(self, work_dir: Path) -> None:
        """Move other runs' checkpoints aside, so that ``--resume`` finds only this run's."""
        resumes, start = self._resume, self._load_from
        if not (resumes or self.cfg.get("overwrite")) and (earlier := latest_checkpoint(work_dir)):
            raise FileExistsError(
                f"{earlier} is from an earlier run, which this one would replace. Add --resume, "
                "choose another --work-dir, or add --cfg-options overwrite=True."
            )
        local = Path(start).resolve() if start and Path(start).is_file() else None
        if local and local.parent != work_dir.resolve():
            local = None
        barrier()
        if self.rank == 0:
            remove_abandoned_files(work_dir)
            if (local or not resumes) and set_aside(work_dir, after=local if resumes else None):
                self.logger.info(f"Moved an earlier run's checkpoints to {work_dir / REPLACED}.")
        barrier()
        if local and not local.exists():
            self._load_from = str(work_dir / REPLACED / local.name)

    def load_or_resume(self) -> None:
        if self._resume and not self._load_from and not self._has_loaded:
            self._load_from = latest_checkpoint(Path(self.work_dir))
            if not self._load_from:
                # No checkpoint yet: start from the config's `load_from`, which `--resume` erased.
                written = Config.fromfile(self.cfg.filename) if self.cfg.filename else {}
                self._resume, self._load_from = False, written.get("load_from")
        super().load_or_resume()

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict:
        checkpoint = super().load_checkpoint(*args, **kwargs)
        # Only the loop that is about to run is built. Training may start from any classes.
        if isinstance(self._train_loop, BaseLoop):
            return checkpoint
        for loop in (self._val_loop, self._test_loop):
            if isinstance(loop, BaseLoop):
                metainfo = getattr(loop.dataloader.dataset, "metainfo", {})
                require_same_order(stored_classes(checkpoint), metainfo.get("classes"))
        return checkpoint

    def resume(self, filename: str, *args: Any, **kwargs: Any) -> None:
        super().resume(filename, *args, **kwargs)
        self.message_hub.update_info("last_good_ckpt", filename, resumed=False)
