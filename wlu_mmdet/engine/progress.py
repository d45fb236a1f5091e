"""Train a config from inside a command, with a progress bar in place of the log."""

from typing import Any

from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner
from tqdm import tqdm

from .logs import quietly
from .runner import WLURunner


class _ProgressHook(Hook):
    def __init__(self, title: str) -> None:
        self.title = title

    def before_train(self, runner: Runner) -> None:
        self.bar = tqdm(desc=self.title, initial=runner.iter, total=runner.max_iters, mininterval=1)

    def after_train_iter(self, runner: Runner, *_: Any, **__: Any) -> None:
        self.bar.update()

    def after_train(self, runner: Runner) -> None:
        self.bar.close()


def train(cfg: Config, title: str) -> Runner:
    """Train in ``cfg.work_dir``, and return the runner, which holds the trained model."""
    with quietly():
        runner = WLURunner.from_cfg(cfg)
        runner.register_hook(_ProgressHook(title))
        runner.train()
    return runner
