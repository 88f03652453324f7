"""Working ahead of a reader on threads, so that waiting for a shard or a store overlaps."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain, islice, repeat
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def map_ahead(
    work: Callable[[_Item], _Result],
    items: Iterable[_Item],
    threads: int,
    timeout: float | None = None,
) -> Iterator[_Result]:
    """Like `map`, with the work for up to `threads` further items under way.

    Raises `TimeoutError` once it has waited `timeout` seconds for one result.
    """
    pool, pending = ThreadPoolExecutor(threads, "ps-ahead"), deque[Callable[[], _Result]]()
    try:
        for item in items:
            try:
                future: Future[_Result] = pool.submit(work, item)
                pending.append(partial(future.result, timeout))
            except RuntimeError:  # Python is exiting, and starts no more work in a pool
                pending.append(partial(work, item))
            if len(pending) > threads:
                yield pending.popleft()()
        while pending:
            yield pending.popleft()()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def primed(items: Iterator[_Item]) -> Iterator[_Item]:
    """The same items, with the first fetched now, so that its wait or its error comes here."""
    return chain(list(islice(items, 1)), items)


def read_ahead(items: Iterator[_Item], timeout: float | None = None) -> Iterator[_Item]:
    """The same items. Each is fetched while the caller uses the item before it."""
    for item in map_ahead(lambda _: next(items, None), repeat(None), 1, timeout):
        if item is None:
            return
        yield item
