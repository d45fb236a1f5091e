"""Errors that say how to mend an mmcv that is missing, too new or built for something else."""

import functools
import shlex
import sys
import warnings

import torch

from ..core.paths import SHIPPED


def _remedy() -> str:
    script = (SHIPPED / "tools" / "install_mmcv.py").resolve()
    command = shlex.join([sys.executable, str(script)])
    return f"To install what fits torch {torch.__version__} and this machine, run:\n\n    {command}"


def require_mmcv() -> None:
    """Raise ``ImportError`` unless MMDetection can use the installed mmcv and its compiled ops."""
    try:
        import mmcv.ops
    except ImportError as error:
        if "libGL" in str(error) or "libgthread" in str(error):
            raise ImportError(
                f"OpenCV needs a system library ({error}). On Debian or Ubuntu, run:\n\n"
                "    apt-get install libgl1 libglib2.0-0"
            ) from error
        raise ImportError(f"mmcv's ops do not load ({error}). {_remedy()}") from error
    try:
        import mmdet  # noqa: F401
    except AssertionError as error:  # its own check of versions, which its forks do not have
        cause = f"MMDetection refuses mmcv {mmcv.__version__}, or MMEngine's version."
        raise ImportError(f"{cause} {_remedy()}") from error
    except ImportError as error:
        raise ImportError(f"MMDetection does not load ({error}). {_remedy()}") from error


def to_channels_last(model: torch.nn.Module) -> None:
    """Store a model's weights channels-last, unless one of its layers fails in that layout."""
    if not any(map(_needs_usual_layout, model.modules())):
        torch.nn.Module.to(model, memory_format=torch.channels_last)  # type: ignore[call-overload]


def _needs_usual_layout(layer: torch.nn.Module) -> bool:
    if any(kind.__module__.startswith("mmcv.ops") for kind in type(layer).__mro__):
        return True  # mmcv's ops misread channels-last inputs without an error
    # On a CPU, torch 2.13's backward pass of a strided 1 x 1 convolution kills the process if the
    # input has fewer channels than a vector register holds: 8 with AVX2, and 16 with AVX-512.
    is_pointwise = isinstance(layer, torch.nn.Conv2d) and layer.kernel_size == (1, 1)
    return is_pointwise and max(layer.stride) > 1 and layer.weight.size(1) < 16  # type: ignore


@functools.cache
def ops_device(device: torch.device) -> torch.device:
    """Return ``device`` if mmcv has kernels for it, and else the CPU.

    It has none for Apple silicon, nor for CUDA if it was built without nvcc.
    """
    from mmcv.ops import nms

    try:
        nms(torch.ones(1, 4, device=device), torch.ones(1, device=device), 0.5)
    except RuntimeError as error:
        if "implementation for device" not in str(error):
            raise
        if device.type == "cuda":
            missing = "mmcv has no CUDA ops, so NMS runs on the CPU. They need nvcc."
            warnings.warn(f"{missing} {_remedy()}", stacklevel=1)
        return torch.device("cpu")
    return device
