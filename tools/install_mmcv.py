"""Install mmcv, with its ops compiled for this interpreter's torch.

The wheel is built once per torch, Python and set of GPUs, and kept under
``$WLU_CACHE`` (default ``~/.cache/wlu_mmdet``). pip's own cache cannot do this
job, because it ignores which torch a wheel was compiled against.

CUDA ops are built where torch sees a GPU, or with ``FORCE_CUDA=1``.
"""

# This script mends broken installs, so it imports neither mmcv nor wlu_mmdet.
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import torch

MMCV = "mmcv==2.1.0"  # the newest that MMDetection 3.3 accepts
BUILD_TOOLS = ("setuptools<80", "wheel", "ninja", "psutil")


def pip(*args: str | Path, env: dict[str, str] | None = None) -> None:
    subprocess.run([sys.executable, "-m", "pip", *args], check=True, env=env)


def build_target() -> str:
    """Name the devices that mmcv's build will compile for."""
    if not torch.cuda.is_available() and os.getenv("FORCE_CUDA") != "1":
        return "cpu"

    from torch.utils.cpp_extension import CUDA_HOME

    if torch.version.cuda is None or CUDA_HOME is None:
        sys.exit(
            "mmcv's CUDA ops need a CUDA build of torch and the matching nvcc. "
            f"Found torch {torch.__version__} and CUDA_HOME={CUDA_HOME}."
        )
    gpus = {torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())}
    listed = os.getenv("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    return "-".join(["cuda", *(listed or (f"{a}.{b}" for a, b in sorted(gpus)))])


def build(folder: Path) -> None:
    """Compile the wheel. It appears in ``folder`` only when it is whole."""
    print(f"Compiling mmcv into {folder}, once: 15 CPU-minutes, or 60 with CUDA.", flush=True)
    flags = "-O2 -g0 -DNDEBUG"  # debug symbols cost a third of the compile time
    env = {
        "CFLAGS": flags,
        "CXXFLAGS": flags,
        "MAX_JOBS": str(min(os.cpu_count() or 1, 8)),  # each job takes up to 2 GB
        **os.environ,
        # Lets the build find ninja in an environment that is not activated.
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
    }
    pip("install", *BUILD_TOOLS)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        options = ["--no-deps", "--no-build-isolation", "--no-cache-dir", "--no-binary=mmcv"]
        pip("wheel", *options, "--wheel-dir", scratch, MMCV, env=env)
        (wheel,) = Path(scratch).glob("*.whl")
        wheel.replace(folder / wheel.name)


def main() -> None:
    cache = Path(os.getenv("WLU_CACHE", Path.home() / ".cache" / "wlu_mmdet"))
    abi = sysconfig.get_config_var("SOABI")
    folder = cache / f"torch-{torch.__version__}-{abi}-{build_target()}"
    if not any(folder.glob("*.whl")):
        build(folder)
    (wheel,) = folder.glob("*.whl")
    pip("uninstall", "--yes", "--quiet", "mmcv", "mmcv-lite")  # both provide `import mmcv`
    pip("install", wheel)


if __name__ == "__main__":
    main()
