"""Time jobs fairly against each other."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch


def median_seconds(
    jobs: Sequence[Callable[[], object]], device: torch.device, rounds: int
) -> list[float]:
    """Run the jobs in turn, so that they meet the same noise, after one round of warm-up."""

    def timed(job: Callable[[], object]) -> float:
        start = time.perf_counter()
        job()
        if device.type != "cpu":
            getattr(torch, device.type).synchronize()
        return time.perf_counter() - start

    times = [[timed(job) for job in jobs] for _ in range(1 + rounds)][1:]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    return f"{device}, {torch.get_num_threads()} thread(s), torch {torch.__version__}"
