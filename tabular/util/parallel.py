"""Thread pools that preserve order and bound the number of pending tasks."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain, islice

from tabular.util import machine

Job = Callable[[], object]
MIN_PARALLEL_ITEMS = 2  # for a single item, starting a thread can cost more than the task


def map_in_parallel[Item, T](function: Callable[[Item], T], items: Iterable[Item]) -> Iterator[T]:
    """Yield `function(item)` for each of `items`, in order, reading only a few items ahead."""
    thread_count = machine.get_thread_count()
    items = iter(items)
    first_items = list(islice(items, MIN_PARALLEL_ITEMS))
    if len(first_items) < MIN_PARALLEL_ITEMS:
        yield from map(function, first_items)
        return
    # Pop the items, so that the list does not keep them in memory.
    items = chain((first_items.pop(0) for _ in range(MIN_PARALLEL_ITEMS)), items)
    pending: deque[Future[T]] = deque()
    with ThreadPoolExecutor(thread_count) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > thread_count + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@contextmanager
def open_job_group_runner() -> Iterator[Callable[[Iterable[Job]], None]]:
    """Yield a function that waits for its previous group of jobs, then starts a group in parallel.

    Exiting the context waits for the last group.
    """
    futures: list[Future[object]] = []

    def wait_for_jobs() -> None:
        for future in futures:
            future.result()

    def start_jobs(jobs: Iterable[Job]) -> None:
        wait_for_jobs()
        futures[:] = map(pool.submit, jobs)

    with ThreadPoolExecutor(machine.get_thread_count()) as pool:
        yield start_jobs
        wait_for_jobs()
