"""Install mmcv, with its ops compiled for this interpreter's torch, and MMDetection if missing.

It takes the maintained forks (``onedl-*``) if one of them is installed, or with ``--onedl``, or
from Python 3.13 on, where OpenMMLab's mmcv does not build.

The wheel is built once per torch, Python and set of GPUs, and kept under
``$WLU_CACHE`` (default ``~/.cache/wlu_mmdet``). pip's own cache cannot do this
job, because it ignores which torch a wheel was compiled against.

CUDA ops are built where torch sees a GPU and an nvcc of the same major CUDA version is installed,
or with ``FORCE_CUDA=1``.
"""

# This script mends broken installs, so it imports neither mmcv nor wlu_mmdet.
import argparse
import importlib.metadata
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from subprocess import PIPE, STDOUT

import torch
from torch.utils.cpp_extension import (
    CUDA_HOME,
    check_compiler_is_gcc,
    get_cxx_compiler,
    include_paths,
)

# By the name that each is imported with. mmcv 2.1 is the newest that MMDetection 3.3 accepts.
OPENMMLAB = dict(mmcv="mmcv==2.1.0", mmdet="mmdet>=3.3,<3.4", mmengine="mmengine>=0.10.3,<1")
ONEDL = dict(mmcv="onedl-mmcv==2.3.6", mmdet="onedl-mmdetection", mmengine="onedl-mmengine")
MIM = "openmim==0.3.7"  # 0.3.9 pins, through its dependencies, a setuptools too old for torch
# openmim and OpenMMLab's packages import pkg_resources, which later versions lack.
SETUPTOOLS = "setuptools<80"
BUILD_TOOLS = ("wheel", "ninja", "psutil")
FLAGS = ("-O2", "-g0", "-DNDEBUG")  # debug symbols cost a third of the compile time
NVCC = "nvcc.exe" if sys.platform == "win32" else "nvcc"
# By nvcc's major version: the newest torch that is built for it and that the plugin supports.
TORCH_FOR_CUDA = {
    "11": "torch==2.7.1 --index-url https://download.pytorch.org/whl/cu118",
    "12": "torch==2.13.0 --index-url https://download.pytorch.org/whl/cu126",
    "13": "torch==2.13.0 --index-url https://download.pytorch.org/whl/cu130",
}
PIP = (sys.executable, "-m", "pip")


def pip(*args: str | Path) -> None:
    subprocess.run([*PIP, *args], check=True)


def nvcc_version() -> str | None:
    """Return the CUDA compiler's release, such as "12.4", or None if there is no compiler."""
    nvcc = Path(CUDA_HOME or "", "bin", NVCC)
    if not nvcc.is_file():
        return None
    printed = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    release = re.search(r"release (\d+\.\d+)", printed)
    return release[1] if release else None


def compiler_problem() -> str | None:
    """Say why mmcv's CUDA ops cannot be compiled, and what would mend that."""
    nvcc, cuda = nvcc_version(), torch.version.cuda
    major = nvcc and nvcc.partition(".")[0]
    if cuda and major == cuda.partition(".")[0]:  # torch accepts any minor version
        return None
    found = f"torch {torch.__version__} is built {f'for CUDA {cuda}' if cuda else 'without CUDA'}"
    if not nvcc:
        return f"{found}, and there is no nvcc (CUDA_HOME={CUDA_HOME}). Install the CUDA toolkit."
    problem = f"{found}, but nvcc is of CUDA {nvcc}. Install the toolkit that fits torch"
    if major in TORCH_FOR_CUDA:
        problem += f', or remove .venv and run: make install TORCH="{TORCH_FOR_CUDA[major]}"'
    return problem


def build_target() -> str:
    """Name the devices that mmcv's build will compile for."""
    forced = os.getenv("FORCE_CUDA") == "1"
    if not torch.cuda.is_available() and not forced:
        if shutil.which("nvidia-smi"):
            print(f"torch {torch.__version__} can use no GPU here, so mmcv is built for the CPU.")
        return "cpu"
    if problem := compiler_problem():
        if forced:
            sys.exit(f"mmcv's CUDA ops cannot be built: {problem}")
        print(
            f"mmcv's CUDA ops cannot be built: {problem}\n"
            "Building for the CPU instead: networks will run on the GPU, and NMS on the CPU.",
            flush=True,
        )
        return "cpu"
    gpus = {torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())}
    listed = os.getenv("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    return "-".join(["cuda", *(listed or (f"{a}.{b}" for a, b in sorted(gpus)))])


def precompiled_header(scratch: Path) -> list[str]:
    """Return flags with which torch's header is parsed once, not once for each of 77 files.

    Only GCC gets them: where a precompiled header does not fit, it reads the plain one.
    """
    compiler = get_cxx_compiler()
    if not check_compiler_is_gcc(compiler):
        return []
    header = scratch / "torch_types.h"
    header.write_text("#include <torch/types.h>\n")
    abi = [] if torch.compiled_with_cxx11_abi() else ["-D_GLIBCXX_USE_CXX11_ABI=0"]
    includes = [f"-I{path}" for path in include_paths()]
    own = shlex.split(sysconfig.get_config_var("CC") or "")[1:]  # conda's -pthread sets a macro
    command = [compiler, *own, "-x", "c++-header", "-std=c++17", "-fPIC", *FLAGS, *abi, *includes]
    failed = subprocess.run([*command, header], capture_output=True).returncode
    return [] if failed else ["-include", str(header)]


def compile_wheel(mmcv: str, out: Path, env: dict[str, str]) -> None:
    """Show ninja's count of finished files, and the rest of the log only on failure."""
    options = ["--verbose", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
    command = [*PIP, "wheel", *options, "--no-binary=:all:", "--wheel-dir", str(out), mmcv]
    log = []
    with subprocess.Popen(command, env=env, stdout=PIPE, stderr=STDOUT, errors="replace") as run:
        for line in run.stdout or ():
            log.append(line)
            if count := re.match(r"\s*\[(\d+)/(\d+)]", line):
                print(f"\rCompiled {count[1]} of {count[2]} files", end="", flush=True)
    print()
    if run.returncode:
        sys.exit("".join(log))


def build(mmcv: str, folder: Path, target: str) -> None:
    """Compile the wheel. It appears in ``folder`` only when it is whole."""
    print(f"Compiling mmcv into {folder}, once.", flush=True)
    pip("install", *BUILD_TOOLS)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as name:
        scratch = Path(name).resolve()
        flags = shlex.join([*FLAGS, *precompiled_header(scratch)])
        env = {
            "CFLAGS": flags,
            "CXXFLAGS": flags,
            "MAX_JOBS": str(min(os.cpu_count() or 1, 8)),  # each job takes up to 2 GB
            **os.environ,
            # Lets the build find ninja in an environment that is not activated.
            "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
        }
        if target == "cpu":
            env["CUDA_VISIBLE_DEVICES"] = "-1"  # mmcv asks for nvcc wherever it sees a GPU
        compile_wheel(mmcv, scratch, env)
        (wheel,) = scratch.glob("*.whl")
        wheel.replace(folder / wheel.name)


def missing_packages(stack: dict[str, str]) -> list[str]:
    wanted = dict(stack, mim=MIM)
    del wanted["mmcv"]
    missing = [package for name, package in wanted.items() if not importlib.util.find_spec(name)]
    return missing + [SETUPTOOLS] * (stack is OPENMMLAB or MIM in missing)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--onedl", action="store_true", help="take the forks")
    installed = {each.name.replace("_", "-") for each in importlib.metadata.distributions()}
    forks = parser.parse_args().onedl or any(name.startswith("onedl-mm") for name in installed)
    stack = ONEDL if forks or sys.version_info >= (3, 13) else OPENMMLAB
    if stack is ONEDL and (stock := installed & {"mmdet", "mmengine"}):
        sys.exit(f"The forks would be mixed with {' and '.join(stock)}. Uninstall those first.")
    if missing := missing_packages(stack):
        pip("install", *missing)

    cache = Path(os.getenv("WLU_CACHE", Path.home() / ".cache" / "wlu_mmdet"))
    abi, target = sysconfig.get_config_var("SOABI"), build_target()
    folder = cache / f"torch-{torch.__version__}-{abi}-{target}{'-onedl' * (stack is ONEDL)}"
    if not any(folder.glob("*.whl")):
        build(stack["mmcv"], folder, target)
    (wheel,) = folder.glob("*.whl")
    if others := installed & {"mmcv", "mmcv-lite", "onedl-mmcv", "onedl-mmcv-lite"}:
        pip("uninstall", "--yes", "--quiet", *others)  # all provide `import mmcv`
    pip("install", wheel)


if __name__ == "__main__":
    main()
