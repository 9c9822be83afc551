"""Maps a function over items on other threads, a limited way ahead of its reader."""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from spma_jax.system.cpu_tuning import usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_THREADS = 16  # Each may hold one whole photo.


def in_parallel(
    function: Callable[[Item], Result], items: Iterable[Item], *, ahead: int = 256, threads: int = 0
) -> Iterator[Result]:
    """Yields the results in order. By default, it uses a thread for each core."""
    pool = ThreadPoolExecutor(threads or min(usable_cores(), _MOST_THREADS))
    pending: collections.deque[Future[Result]] = collections.deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
