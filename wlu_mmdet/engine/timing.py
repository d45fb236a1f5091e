"""Time jobs fairly against each other."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from mmengine.dataset import BaseDataset, pseudo_collate

from ..models.detector import WLUDetector
from ..models.plan import Plan
from ..models.sources import Batch


def median_seconds(
    jobs: Sequence[Callable[[], object]], device: torch.device, rounds: int
) -> list[float]:
    """Return each job's median time. They take turns, so that they meet the same noise."""

    def timed(job: Callable[[], object]) -> float:
        start = time.perf_counter()
        job()
        if device.type != "cpu":
            getattr(torch, device.type).synchronize()
        return time.perf_counter() - start

    times = [[timed(job) for job in jobs] for _ in range(1 + rounds)][1:]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def hardware(device: torch.device) -> str:
    """Return a description of the device, for a report."""
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    return f"{device}, {torch.get_num_threads()} thread(s), torch {torch.__version__}"


@torch.no_grad()
def milliseconds_per_image(
    models: Sequence[tuple[WLUDetector, Plan]], images: BaseDataset, budget: float = 20
) -> list[float]:
    """Return each model's time from a resized image to detections, taking turns on a few images.

    It takes about ``budget`` seconds at most.
    """

    def predict(model: Any, plan: Plan, loaded: dict) -> object:
        return plan.predict(model, Batch.of(**model.data_preprocessor(loaded)))

    loaded = [pseudo_collate([images[row]]) for row in range(min(len(images), 8))]
    jobs = [partial(predict, *model, batch) for batch in loaded for model in models]
    device = next(models[-1][0].parameters()).device
    (once,) = median_seconds([lambda: [job() for job in jobs[: len(models)]]], device, rounds=1)
    jobs = jobs[: len(models) * max(int(budget / once / 3), 1)]
    rounds = int(np.clip(budget / once * len(models) / len(jobs) - 1, 1, 9))
    seconds = np.reshape(median_seconds(jobs, device, rounds), (-1, len(models)))
    return (1e3 * seconds.mean(axis=0)).tolist()
