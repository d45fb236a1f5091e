"""Train at a recipe's total batch on any number of devices."""

import contextlib
import math
from collections import defaultdict
from typing import Any

from mmengine.model import is_model_wrapper
from mmengine.runner import IterBasedTrainLoop, Runner
from torch import Tensor


class AccumulatingTrainLoop(IterBasedTrainLoop):
    """A loop whose iteration is one step of the optimizer, on a batch of ``size`` in all.

    MMEngine's ``accumulative_counts`` counts every forward pass as an iteration, and so do its
    schedulers, its hooks and the changes of input size. Here they see real steps alone.

    Args:
        size: The images of a step, on all devices together. It is rounded to a multiple of those.
        per_pass: The most images that go through the network at once. The loss is scaled as a
            sum over this many, which is what each device has in the recipe itself.
    """

    def __init__(
        self, runner: Runner, dataloader: dict, size: int, per_pass: int, **kwargs: Any
    ) -> None:
        self.share = max(round(size / runner.world_size), 1)
        self.passes = math.ceil(self.share / per_pass)
        self.loss_scale = per_pass / self.share
        # Workers hand over small batches, which keeps their shared memory as it is without us.
        loaded = max(count for count in range(1, per_pass + 1) if self.share % count == 0)
        self.loads = self.share // loaded
        super().__init__(runner, {**dataloader, "batch_size": loaded}, **kwargs)
        runner.logger.info(
            f"Each step takes {self.share * runner.world_size} images: {self.share} on each of "
            f"{runner.world_size} device(s), in {self.passes} pass(es)."
        )

    def run_iter(self, data_batch: Any) -> None:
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
        logs: dict[str, Any] = defaultdict(float)
        for index in range(self.passes):
            # Dealt out as the sampler deals to devices, so batch norm sees the same groups.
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
