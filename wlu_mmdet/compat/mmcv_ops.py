"""Errors that say how to mend an mmcv that is missing, too new or built for something else."""

import functools
import shlex
import sys

import torch

from ..paths import SHIPPED


def _remedy() -> str:
    script = (SHIPPED / "tools" / "install_mmcv.py").resolve()
    command = shlex.join([sys.executable, str(script)])
    return f"To build mmcv for torch {torch.__version__} on this machine, run:\n\n    {command}"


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
    if not mmcv.__version__.startswith(("2.0.", "2.1.")):
        raise ImportError(f"MMDetection 3.3 refuses mmcv {mmcv.__version__}. {_remedy()}")


@functools.cache
def require_ops(device: torch.device) -> None:
    """Raise ``RuntimeError`` unless mmcv has kernels for ``device``.

    A CPU-only mmcv imports without complaint and fails at the first NMS on a GPU.
    """
    from mmcv.ops import nms

    boxes, scores = torch.ones(1, 4, device=device), torch.ones(1, device=device)
    try:
        nms(boxes, scores, 0.5)
    except RuntimeError as error:
        raise RuntimeError(f"mmcv has no working ops for {device}. {_remedy()}") from error
