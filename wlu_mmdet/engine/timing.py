"""Time jobs fairly against each other."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from mmengine.dataset import BaseDataset, pseudo_collate

_SECONDS = 20  # about what timing some models may take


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


@torch.no_grad()
def milliseconds_per_image(models: Sequence[Any], images: BaseDataset) -> list[float]:
    """Time each model from the network's input to detections, in turn on each of a few images."""
    loaded = [pseudo_collate([images[row]]) for row in range(min(len(images), 8))]
    jobs = [partial(model.test_step, batch) for batch in loaded for model in models]
    device = models[-1].data_preprocessor.device
    (once,) = median_seconds([lambda: [job() for job in jobs[: len(models)]]], device, rounds=1)
    rounds = int(np.clip(_SECONDS / (once * len(loaded)), 1, 9))
    seconds = np.reshape(median_seconds(jobs, device, rounds), (-1, len(models)))
    return (1e3 * seconds.mean(axis=0)).tolist()
