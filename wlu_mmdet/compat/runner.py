"""MMEngine's runner, mended for CPUs and for long runs."""

import itertools
from typing import Any

import torch
from mmengine.config import ConfigDict
from mmengine.dataset import InfiniteSampler
from mmengine.device import get_device
from mmengine.dist import is_distributed
from mmengine.registry import RUNNERS  # the one that MMDetection's tools look in
from mmengine.runner import IterBasedTrainLoop, Runner
from torch import nn
from torch.utils.data import DataLoader


def _swapped(settings: Any, stock: str, ours: str) -> Any:
    """Put our subclass in the place of a stock component that would drop the uncertainty."""
    if isinstance(settings, dict) and settings.get("type") == stock:
        return ConfigDict({**settings, "type": ours})
    return settings


@RUNNERS.register_module()
class WLURunner(Runner):
    """The stock runner with its faults mended. Select it with ``runner_type="WLURunner"``.

    It reads one more config key: ``channels_last=True`` stores the weights in that memory
    format, in which small networks train faster on a CPU.
    """

    def setup_env(self, env_cfg: dict) -> None:
        # MMEngine's launcher selects a CUDA device even where there is none.
        if self.launcher == "pytorch" and get_device() == "cpu" and not is_distributed():
            torch.distributed.init_process_group("gloo")
        super().setup_env(env_cfg)

    def build_model(self, model: nn.Module | dict) -> nn.Module:
        if isinstance(model, dict) and "data_preprocessor" in model.get("module", ()):
            # Under `--tta`, a variable of this name in a base config would replace the model's.
            model.pop("data_preprocessor", None)
        built = super().build_model(_swapped(model, "DetTTAModel", "WLUTTAModel"))
        if hasattr(built, "certificate"):
            built.cfg = self.cfg  # lets it refuse intervals at another input size
        return built

    def build_visualizer(self, visualizer: Any = None) -> Any:
        return super().build_visualizer(_swapped(visualizer, "DetLocalVisualizer", "WLUVisualizer"))

    def wrap_model(self, model_wrapper_cfg: dict | None, model: nn.Module) -> nn.Module:
        if self.cfg.get("channels_last", False):
            model = model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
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
        return Runner.build_dataloader(dataloader, *args, **kwargs)

    def resume(self, *args: Any, **kwargs: Any) -> None:
        super().resume(*args, **kwargs)
        loop = self.train_loop
        if type(loop) is IterBasedTrainLoop and type(loop.dataloader.sampler) is InfiniteSampler:
            self._skip_seen_batches(loop)

    def _skip_seen_batches(self, loop: IterBasedTrainLoop) -> None:
        """Move the sampler to where the run stopped, without loading any image.

        The stock loop gets there by loading and augmenting every batch that it has seen,
        which late in the paper's schedule is 30 million images. It gets blanks instead.
        """
        loader = loop.dataloader
        seen = loop.iter * loader.batch_sampler.batch_size
        replay = InfiniteSampler(loader.dataset, loader.sampler.shuffle, seed=self.seed)
        loader.sampler.indices = itertools.islice(replay, seen, None)
        loop.dataloader_iterator = itertools.chain(itertools.repeat(None, loop.iter), loader)
