"""An iteration-based loop that keeps a recipe's total batch on any number of devices."""

import collections
import contextlib
import itertools
import math
from typing import Any

from mmengine.dataset import InfiniteSampler
from mmengine.model import is_model_wrapper
from mmengine.registry import LOOPS
from mmengine.runner import IterBasedTrainLoop, Runner
from torch import Tensor
from torch.utils.data import DataLoader


@LOOPS.register_module()
class WLUTrainLoop(IterBasedTrainLoop):
    """``IterBasedTrainLoop`` that accumulates gradients, and resumes without loading old batches.

    It accumulates if the dataloader has ``batch_size=None``, and the config has
    ``total_batch = dict(size=..., per_pass=...)``:

    - ``size`` is the number of images in a step, on all devices together. It is rounded to a
      multiple of the number of devices.
    - ``per_pass`` is the most images that go through the network at once. The loss is scaled as a
      sum over this many images, which is what each device has in the original recipe.

    An iteration is then one step of the optimizer. With MMEngine's ``accumulative_counts``, the
    schedulers, the hooks and the changes of input size would count every forward pass.
    """

    def __init__(self, runner: Runner, dataloader: DataLoader | dict, **kwargs: Any) -> None:
        self.accumulates, self.loads = False, 1  # `loads` counts the loaded batches of a step
        total = runner.cfg.get("total_batch")
        if total and isinstance(dataloader, dict) and dataloader.get("batch_size") is None:
            # A user who scales the rate, or accumulates, has made up for a smaller batch already.
            scales_rate = (runner.auto_scale_lr or {}).get("enable")
            if scales_rate or runner.cfg.optim_wrapper.get("accumulative_counts", 1) > 1:
                dataloader["batch_size"] = total["per_pass"]
            else:
                dataloader = {**dataloader, "batch_size": self._plan_step(runner, **total)}
        super().__init__(runner, dataloader, **kwargs)

    def _plan_step(self, runner: Runner, size: int, per_pass: int) -> int:
        """Divide a step among the devices and into passes. Return the dataloader's batch size."""
        share = max(round(size / runner.world_size), 1)
        self.accumulates = True
        self.passes, self.loss_scale = math.ceil(share / per_pass), per_pass / share
        # Workers hand over small batches, so they need no more shared memory than usual.
        batch_size = max(count for count in range(1, per_pass + 1) if share % count == 0)
        self.loads = share // batch_size
        runner.logger.info(
            f"Each step takes {share * runner.world_size} images: {share} on each of "
            f"{runner.world_size} device(s), in {self.passes} pass(es)."
        )
        return batch_size

    def run(self) -> Any:
        loader = self.dataloader
        sampler: Any = getattr(loader.batch_sampler, "sampler", None)
        if self.iter and type(sampler) is InfiniteSampler:
            # The stock loop loads and augments every batch that it has seen, which late in the
            # paper's schedule is 30 million images. Move the sampler on, and give it blanks.
            seen = self.iter * self.loads * loader.batch_sampler.batch_size
            replay = InfiniteSampler(loader.dataset, sampler.shuffle, seed=self.runner.seed)
            sampler.indices = itertools.islice(replay, seen, None)
            self.dataloader_iterator = _AfterBlanks(itertools.repeat(None, self.iter), loader)
        return super().run()

    def run_iter(self, data_batch: Any) -> None:
        if not self.accumulates:
            super().run_iter(data_batch)
            return
        parts = [data_batch, *(next(self.dataloader_iterator) for _ in range(self.loads - 1))]
        batch = {key: [item for part in parts for item in part[key]] for key in data_batch}
        self.runner.call_hook("before_train_iter", batch_idx=self._iter, data_batch=batch)
        outputs = self._step(batch)
        self.runner.call_hook(
            "after_train_iter", batch_idx=self._iter, data_batch=batch, outputs=outputs
        )
        self._iter += 1

    def _step(self, batch: dict) -> dict[str, Tensor]:
        wrapped: Any = self.runner.model
        optimizer: Any = self.runner.optim_wrapper
        model = wrapped.module if is_model_wrapper(wrapped) else wrapped
        batch = model.data_preprocessor(batch, True)  # once, so that a step has one input size
        logs: dict[str, Any] = collections.defaultdict(float)
        for index in range(self.passes):
            # Split as the sampler splits among devices, so batch norm sees the same groups.
            part = {key: values[index :: self.passes] for key, values in batch.items()}
            waits = index < self.passes - 1 and hasattr(wrapped, "no_sync")
            with wrapped.no_sync() if waits else contextlib.nullcontext():
                with optimizer.optim_context(wrapped):
                    loss, terms = model.parse_losses(wrapped(**part, mode="loss"))
                optimizer.backward(loss * self.loss_scale)
            for name, value in terms.items():
                logs[name] += value.detach() * self.loss_scale
        optimizer.step()
        optimizer.zero_grad()
        return dict(logs)


class _AfterBlanks(itertools.chain):
    def skip_iter(self, count: int) -> None:
        """Skip batches. MMEngine's fork calls this, where MMEngine itself calls ``next``."""
        collections.deque(itertools.islice(self, count), maxlen=0)
