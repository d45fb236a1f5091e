"""Read and draw in threads while the network runs. OpenCV and Pillow release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")
_THREADS = min(os.cpu_count() or 1, 4)


def in_threads(work: Callable[[Item], Any], items: Iterable[Item]) -> Iterator[tuple[Item, Future]]:
    """Yield each item, in order, with the future of ``work(item)``.

    Only a few items are read ahead, to limit memory. If ``items`` raises an exception, including
    ``KeyboardInterrupt``, the items before it are still yielded.
    """
    pending: deque[tuple[Item, Future]] = deque()
    with ThreadPoolExecutor(_THREADS) as pool:
        try:
            for item in items:
                pending.append((item, pool.submit(work, item)))
                if len(pending) > 2 * _THREADS:
                    yield pending.popleft()
        except (Exception, KeyboardInterrupt):
            yield from pending
            raise
        yield from pending
