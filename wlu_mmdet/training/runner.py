"""MMEngine's runner, mended for CPUs and for long runs."""

import collections
import itertools
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config, ConfigDict
from mmengine.dataset import InfiniteSampler
from mmengine.device import get_device
from mmengine.dist import is_distributed, master_only
from mmengine.registry import RUNNERS  # the one that MMDetection's tools look in
from mmengine.runner import BaseLoop, IterBasedTrainLoop, Runner
from torch import nn
from torch.utils.data import DataLoader

from ..compat.checkpoints import stored_classes
from ..compat.devices import CpuAmpOptimWrapper
from ..compat.mmcv_ops import to_channels_last
from ..data.labels import require_same_order
from ..files import replacing
from ..models import GaussianYOLOV3Head, WLUDetector
from ..settings.text import LiteralConfig
from .accumulation import AccumulatingTrainLoop
from .hooks import ClassCountHook, FiniteLossHook, divergence


def _swapped(settings: Any, stock: str, ours: str | type) -> Any:
    """Put our subclass in the place of a stock component that has a fault."""
    if isinstance(settings, dict) and settings.get("type") == stock:
        return ConfigDict({**settings, "type": ours})
    return settings


def latest_checkpoint(work_dir: Path) -> str | None:
    """Find the newest checkpoint. A kill can leave ``last_checkpoint`` empty or one step behind."""
    pointer = work_dir / "last_checkpoint"
    named = pointer.read_text().strip() if pointer.exists() else ""
    if "://" in named:
        return named
    files = [Path(named), *work_dir.glob("epoch_*.pth"), *work_dir.glob("iter_*.pth")]
    newest = max(filter(Path.is_file, files), key=lambda file: file.stat().st_mtime, default=None)
    return str(newest) if newest else None


@RUNNERS.register_module()
class WLURunner(Runner):
    """The stock runner with its faults mended. Select it with ``runner_type="WLURunner"``.

    It reads three more config keys. ``overwrite=True`` lets a new run replace an earlier one's
    checkpoints. ``channels_last=True`` stores the weights in that memory format, which is faster on
    a CPU, and there the default for our head. ``total_batch`` holds the arguments of
    ``AccumulatingTrainLoop``, and applies while ``train_dataloader.batch_size`` is ``None``.
    """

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
        built = super().build_model(_swapped(model, "DetTTAModel", "WLUTTAModel"))
        if isinstance(built, WLUDetector):
            built.cfg = self.cfg  # lets it refuse intervals at another input size
        return built

    def build_train_loop(self, loop: BaseLoop | dict) -> BaseLoop:
        loader, total = self._train_dataloader, self.cfg.get("total_batch")
        if isinstance(loop, BaseLoop) or not total or not isinstance(loader, dict):
            return super().build_train_loop(loop)
        if loader.get("batch_size") is None:
            # Whoever scales the rate, or accumulates, has made up for a smaller batch already.
            scaled = (self.auto_scale_lr or {}).get("enable")
            own = scaled or self.cfg.optim_wrapper.get("accumulative_counts", 1) > 1
            if loop.get("type") == "IterBasedTrainLoop" and not own:
                return super().build_train_loop({**loop, **total, "type": AccumulatingTrainLoop})
            loader["batch_size"] = total["per_pass"]
        self.logger.info(f"Each step takes {loader['batch_size'] * self.world_size} images.")
        return super().build_train_loop(loop)

    def build_optim_wrapper(self, optim_wrapper: Any) -> Any:
        if get_device() == "cpu":
            optim_wrapper = _swapped(optim_wrapper, "AmpOptimWrapper", CpuAmpOptimWrapper)
        return super().build_optim_wrapper(optim_wrapper)

    def build_visualizer(self, visualizer: Any = None) -> Any:
        return super().build_visualizer(_swapped(visualizer, "DetLocalVisualizer", "WLUVisualizer"))

    def wrap_model(self, model_wrapper_cfg: dict | None, model: nn.Module) -> nn.Module:
        is_ours = any(isinstance(each, GaussianYOLOV3Head) for each in model.children())
        if self.cfg.get("channels_last", is_ours and get_device() == "cpu"):
            to_channels_last(model)
        if self.distributed and get_device() == "cpu" and model_wrapper_cfg is None:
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
        getattr(built.dataset, "require_images", lambda: None)()  # now, not at the first validation
        return built

    def register_default_hooks(self, hooks: dict | None = None) -> None:
        hooks = dict(hooks or {})
        checkpoint = hooks.get("checkpoint", dict(type="CheckpointHook", interval=1))
        hooks["checkpoint"] = _swapped(checkpoint, "CheckpointHook", "SafeCheckpointHook")
        super().register_default_hooks(hooks)
        self.register_hook(FiniteLossHook())
        self.register_hook(ClassCountHook())

    @master_only
    def save_checkpoint(self, out_dir: str, filename: str, *args: Any, **kwargs: Any) -> None:
        """Save finite weights only, and to a local folder whole or not at all."""
        if not all(value.isfinite().all() for value in self.model.state_dict().values()):
            raise divergence(self, "The weights")
        if "://" in str(out_dir):
            super().save_checkpoint(out_dir, filename, *args, **kwargs)
        else:
            with replacing(Path(out_dir, filename)) as scratch:
                super().save_checkpoint(str(scratch.parent), scratch.name, *args, **kwargs)
        self.message_hub.update_info("last_good_ckpt", f"{out_dir}/{filename}", resumed=False)

    def train(self) -> nn.Module:
        earlier = latest_checkpoint(Path(self.work_dir))
        if earlier and not (self._resume or self.cfg.get("overwrite")):  # type: ignore[has-type]
            raise FileExistsError(
                f"{earlier} is from an earlier run, which this one would replace. Add --resume, "
                "choose another --work-dir, or add --cfg-options overwrite=True."
            )
        return super().train()

    def load_or_resume(self) -> None:
        if self._resume and not self._load_from and not self._has_loaded:  # type: ignore[has-type]
            self._load_from = latest_checkpoint(Path(self.work_dir))
            if not self._load_from:
                # `--resume` erases `load_from`, which a run that saved nothing yet must start from.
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
        loop = self.train_loop
        if (
            type(loop) in (IterBasedTrainLoop, AccumulatingTrainLoop)
            and type(loop.dataloader.sampler) is InfiniteSampler
        ):
            self._skip_seen_batches(loop)

    def _skip_seen_batches(self, loop: IterBasedTrainLoop) -> None:
        """Move the sampler to where the run stopped, without loading any image.

        The stock loop gets there by loading and augmenting every batch that it has seen,
        which late in the paper's schedule is 30 million images. It gets blanks instead.
        """
        loader = loop.dataloader
        seen = loop.iter * getattr(loop, "share", loader.batch_sampler.batch_size)
        replay = InfiniteSampler(loader.dataset, loader.sampler.shuffle, seed=self.seed)
        loader.sampler.indices = itertools.islice(replay, seen, None)
        loop.dataloader_iterator = _AfterBlanks(itertools.repeat(None, loop.iter), loader)


class _AfterBlanks(itertools.chain):
    def skip_iter(self, count: int) -> None:
        """How MMEngine's fork skips, where MMEngine itself calls ``next``."""
        collections.deque(itertools.islice(self, count), maxlen=0)
