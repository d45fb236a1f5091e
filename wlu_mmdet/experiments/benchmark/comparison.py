"""Time one piece of work in two ways, and measure their memory."""

import os
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from ...engine.timing import median_seconds

Job = Callable[[], object]


@dataclass
class Comparison:
    """``ours`` against a ``reference``. One call of either does the work ``repeats`` times."""

    work: str
    ours: Job
    reference: Job
    against: str
    rounds: int
    repeats: int = 1

    def run(self, device: torch.device) -> dict[str, Any]:
        jobs = (self.ours, self.reference)
        ours, reference = (
            1e3 * s / self.repeats for s in median_seconds(jobs, device, self.rounds)
        )
        return dict(
            work=self.work,
            against=self.against,
            ms=ours,
            reference_ms=reference,
            ratio=ours / reference,
            peak_mb=peak_bytes(self.ours, device) / 1e6,
            reference_peak_mb=peak_bytes(self.reference, device) / 1e6,
        )


def peak_bytes(job: Job, device: torch.device) -> int:
    """The most that a job holds at once in tensors and arrays, beyond what was there before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        job()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        tracemalloc.start()
        job()
        arrays = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    events = profile.kineto_results.events()
    return arrays + max(accumulate(e.nbytes() for e in events if e.name() == "[memory]"), default=0)
