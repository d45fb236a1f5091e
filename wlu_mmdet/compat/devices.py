"""Choose the device, and use bfloat16 on a CPU. MMEngine has no option for either."""

import contextlib
from collections.abc import Iterator
from typing import Any

import mmengine.device.utils
import torch
from mmengine.device import get_device
from mmengine.optim import OptimWrapper
from mmengine.registry import OPTIM_WRAPPERS
from torch import nn


def usable_device(name: str | None) -> torch.device:
    """Return the named device, or else the best one. Raise ``ValueError`` if there is none such."""
    try:
        return torch.empty(0, device=name or get_device()).device
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises all three
        cause = str(error).splitlines()[0].split(". ")[0]
        raise ValueError(f"The device {name!r} cannot be used here: {cause}") from error


def select_device(name: str) -> None:
    """Make this the device that MMEngine and our commands use from now on."""
    device = usable_device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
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
