"""Train a config from inside a command, with a progress bar in place of the log."""

import contextlib
import io
import logging
from collections.abc import Iterator
from typing import Any

from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.logging import MMLogger
from mmengine.runner import Runner
from tqdm import tqdm

from ...training.runner import WLURunner


class _ProgressHook(Hook):
    def __init__(self, title: str) -> None:
        self.title = title

    def before_train(self, runner: Runner) -> None:
        self.bar = tqdm(desc=self.title, initial=runner.iter, total=runner.max_iters, mininterval=1)

    def after_train_iter(self, runner: Runner, *_: Any, **__: Any) -> None:
        self.bar.update()

    def after_train(self, runner: Runner) -> None:
        self.bar.close()


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hide what MMEngine and pycocotools print, but for warnings. Log files get everything."""
    console = MMLogger.get_current_instance().handlers[0]  # which holds the real stdout
    level = console.level
    console.setLevel(logging.WARNING)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        console.setLevel(level)


def train(cfg: Config, title: str) -> Runner:
    """Train in ``cfg.work_dir``, and return the runner, which holds the trained model."""
    with quietly():
        runner = WLURunner.from_cfg(cfg)
        runner.register_hook(_ProgressHook(title))
        runner.train()
    return runner
