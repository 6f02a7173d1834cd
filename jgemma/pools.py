"""Work spread over threads, processes or hosts."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import Any, NamedTuple


class Crew(NamedTuple):
    """The processes that do one job together, and this one's place among them."""

    place: int = 0
    size: int = 1
    exchange: Callable[[Any], list[Any]] = lambda value: [value]


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


READERS = min(8, cores())


def in_order(
    pool: Executor, work: Callable[[Any], Any], items: Iterable[Any], ahead: int = READERS
) -> Iterator[Any]:
    """As `pool.map`, but with only the next few results in memory."""
    pending: deque[Future[Any]] = deque()
    for item in items:
        pending.append(pool.submit(work, item))
        if len(pending) > ahead:
            yield pending.popleft().result()
    yield from (each.result() for each in pending)
