"""Working ahead of a reader, on threads, so that waiting for a store overlaps with the rest."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import repeat, takewhile
from typing import TypeVar

from ps_core.batch import RowBatch

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def map_ahead(
    work: Callable[[_Item], _Result], items: Iterable[_Item], threads: int
) -> Iterator[_Result]:
    """`map`, with the work for so many further items under way."""
    pool, pending = ThreadPoolExecutor(threads, "ps-backup"), deque[Future[_Result]]()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def read_ahead(stream: Iterator[RowBatch]) -> Iterator[RowBatch]:
    """The same, with the next batch on its way while this one is used."""
    batches = map_ahead(lambda _: next(stream, None), repeat(None), threads=1)
    return takewhile(lambda batch: batch is not None, batches)  # type: ignore[arg-type]
