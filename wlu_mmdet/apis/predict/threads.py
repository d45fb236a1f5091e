"""Read and draw while the network runs. OpenCV and Pillow release the interpreter's lock."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")
_THREADS = min(os.cpu_count() or 1, 4)


def in_threads(work: Callable[[Item], Any], items: Iterable[Item]) -> Iterator[tuple[Item, Future]]:
    """Yield each item, in order, with its work begun. Only a few are taken ahead, to bound memory.

    If ``items`` raises, even for Ctrl-C, those that it gave before are still yielded.
    """
    begun: deque[tuple[Item, Future]] = deque()
    with ThreadPoolExecutor(_THREADS) as pool:
        try:
            for item in items:
                begun.append((item, pool.submit(work, item)))
                if len(begun) > 2 * _THREADS:
                    yield begun.popleft()
        except (Exception, KeyboardInterrupt):
            yield from begun
            raise
        yield from begun
