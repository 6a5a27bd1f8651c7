"""Runs jobs on a pool of threads without letting their results pile up."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

MAX_THREADS = 8

Result = TypeVar("Result")


def in_order(jobs: Iterable[Callable[[], Result]], threads: int) -> Iterator[Result]:
    """Each job's result, in order, from at most this many threads. Few are queued, so Ctrl-C has few to wait for."""
    threads = min(threads, os.cpu_count() or 1, MAX_THREADS)
    if threads < 2:
        yield from (job() for job in jobs)
        return
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for job in jobs:
            pending.append(pool.submit(job))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
