"""Choose the device, and use bfloat16 on a CPU. MMEngine has no option for either."""

import contextlib
import os
import shutil
import subprocess
import warnings
from collections.abc import Iterator
from typing import Any

import mmengine.device.utils
import torch
from mmengine.device import get_device
from mmengine.optim import OptimWrapper
from mmengine.registry import OPTIM_WRAPPERS
from torch import nn


class UnusableGpuError(RuntimeError):
    """The machine has an NVIDIA GPU that torch cannot use."""


def require_usable_gpu() -> None:
    """Raise ``UnusableGpuError`` if the machine has an NVIDIA GPU that torch cannot use.

    Hiding the GPUs with ``CUDA_VISIBLE_DEVICES`` selects the CPU, and skips this check.
    """
    hidden = os.getenv("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or torch.cuda.is_available() or not shutil.which("nvidia-smi"):
        return
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True)
    gpu = answer.stdout.strip().partition("\n")[0]
    if not gpu or (answer.returncode and "mismatch" not in gpu):  # a driver without a GPU
        return
    cause = "It finds no device."
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # AssertionError: a build without CUDA
        cause = f"{str(error).split('. ')[0].rstrip('.')}."
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    raise UnusableGpuError(
        f"This machine has an NVIDIA GPU ({gpu}), but torch {torch.__version__}, built {build}, "
        f"cannot use it: {cause} Update the driver, or install a torch for the CUDA version that "
        "nvidia-smi shows. To train on the CPU, set CUDA_VISIBLE_DEVICES=-1."
    )


def usable_device(name: str | None) -> torch.device:
    """Return the named device, by default the best one. Raise ``ValueError`` if it is unusable."""
    try:
        return torch.empty(0, device=name or get_device()).device
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises all three
        cause = str(error).splitlines()[0].split(". ")[0]
        raise ValueError(f"The device {name!r} cannot be used here: {cause}") from error


def select_device(name: str) -> None:
    """Set the device that MMEngine and the ``wlu`` commands use from now on."""
    device = usable_device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    elif not torch.cuda.is_available():
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # see `require_usable_gpu`
    mmengine.device.utils.DEVICE = device.type


@OPTIM_WRAPPERS.register_module()
class CpuAmpOptimWrapper(OptimWrapper):
    """``AmpOptimWrapper`` for a CPU. bfloat16 has float32's range, so it needs no loss scale."""

    def __init__(self, loss_scale: Any = None, dtype: Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)

    @contextlib.contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        with super().optim_context(model), torch.autocast("cpu", torch.bfloat16):
            yield

    def step(self, **kwargs: Any) -> None:
        """Skip a step whose gradients are not finite, as ``GradScaler`` does on a GPU."""
        parameters = [param for group in self.optimizer.param_groups for param in group["params"]]
        sums = [param.grad.sum() for param in parameters if param.grad is not None]
        if not sums or torch.stack(sums).isfinite().all():
            super().step(**kwargs)
