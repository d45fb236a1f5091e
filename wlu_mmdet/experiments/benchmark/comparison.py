"""Compare the time and memory of two implementations of the same work."""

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
    """Two jobs to compare. ``against`` names the reference. A call does ``repeats`` of the work."""

    work: str
    ours: Job
    reference: Job
    against: str
    rounds: int
    repeats: int = 1

    def run(self, device: torch.device) -> dict[str, Any]:
        """Return both jobs' median milliseconds and peak memory, and the ratio of their times."""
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
    """Return the peak memory that a job allocates for tensors and arrays, in bytes."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        job()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # else the profiler logs each start and stop
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        tracemalloc.start()
        job()
        arrays = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    events = profile.kineto_results.events()
    return arrays + max(accumulate(e.nbytes() for e in events if e.name() == "[memory]"), default=0)
