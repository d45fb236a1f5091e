"""Hooks that stop a misconfigured or diverging run, and keep its last good checkpoint."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from mmengine.hooks import CheckpointHook, Hook
from mmengine.optim import AmpOptimWrapper
from mmengine.registry import HOOKS
from mmengine.runner import Runner
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from ..models.loading import class_counts
from .devices import CpuAmpOptimWrapper

_MAX_SKIPPED_STEPS = 10


class ClassCountError(ValueError):
    """The head and the data have different numbers of classes."""


def divergence(runner: Runner, what: str, steps: int = 1) -> FloatingPointError:
    """Return the error to raise when ``what`` has not been finite for ``steps`` iterations."""
    last = runner.message_hub.runtime_info.get("last_good_ckpt")
    kept = f"The last good checkpoint is {last}." if last else "No checkpoint was saved yet."
    return FloatingPointError(
        f"{what} stopped being finite at iteration {runner.iter + 2 - steps}. {kept} "
        "Try a lower learning rate or a longer warm-up."
    )


class ClassCountHook(Hook):
    """Raise ``ClassCountError`` before the first step if head and data differ in class count."""

    def before_train(self, runner: Runner) -> None:
        self._check(runner, runner.train_dataloader.dataset)

    def before_test(self, runner: Runner) -> None:
        self._check(runner, runner.test_dataloader.dataset)

    @staticmethod
    def _check(runner: Runner, dataset: Any) -> None:
        model = getattr(runner.model, "module", runner.model)
        metainfo = getattr(dataset, "metainfo", {})
        classes = metainfo.get("thing_classes") or metainfo.get("classes")
        for name, count in class_counts(model):
            if classes and count != len(classes):
                raise ClassCountError(
                    f"model.{name}.num_classes is {count}, but the data have {len(classes)} "
                    "classes. Change it, or the dataset's metainfo.classes."
                )


class FiniteLossHook(Hook):
    """Stop the run when the loss is NaN or infinite.

    With mixed precision, occasional overflows are normal and the optimizer skips those steps, so
    the run stops only after ``_MAX_SKIPPED_STEPS`` in a row. A skipped step still corrupts the
    batch-norm statistics, so the hook restores them.
    """

    priority = "HIGHEST"

    def before_train(self, runner: Runner) -> None:
        self.skips = isinstance(runner.optim_wrapper, AmpOptimWrapper | CpuAmpOptimWrapper)
        self.skipped = 0
        buffers = runner.model.named_buffers() if self.skips else ()
        self.statistics = [buffer for name, buffer in buffers if ".running_" in name]

    def before_train_iter(self, runner: Runner, *_: Any, **__: Any) -> None:
        if self.statistics:
            self.saved = parameters_to_vector(self.statistics)

    def after_train_iter(self, runner: Runner, *_: Any, outputs: Any = None, **__: Any) -> None:
        if not outputs or torch.as_tensor(outputs.get("loss", 0)).isfinite().all():
            self.skipped = 0
            return
        self.skipped += 1
        if not self.skips or self.skipped == _MAX_SKIPPED_STEPS:
            raise divergence(runner, "The loss", self.skipped)
        if self.statistics:
            vector_to_parameters(self.saved, self.statistics)
        runner.logger.warning(f"Skipped iteration {runner.iter + 1}, whose loss is not finite.")


@HOOKS.register_module()
class SafeCheckpointHook(CheckpointHook):
    """``CheckpointHook`` that removes an old checkpoint after saving the new one, not before."""

    def _save_checkpoint_with_step(self, *args: Any, **kwargs: Any) -> None:
        with self._deferring_removal():
            super()._save_checkpoint_with_step(*args, **kwargs)

    def _save_best_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with self._deferring_removal():
            super()._save_best_checkpoint(*args, **kwargs)

    @contextlib.contextmanager
    def _deferring_removal(self) -> Iterator[None]:
        backend: Any = self.file_backend  # type: ignore[has-type]
        to_remove: list[str] = []
        self.file_backend = copy.copy(backend)
        self.file_backend.remove = to_remove.append
        try:
            yield
        finally:
            self.file_backend = backend
        current = {self.last_ckpt, getattr(self, "best_ckpt_path", None)}
        current.update(getattr(self, "best_ckpt_path_dict", {}).values())
        for path in set(to_remove) - current:
            backend.remove(path)
