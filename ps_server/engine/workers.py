"""The threads on which the event loop has its blocking work done.

Each kind of work has its own, so that no kind queues behind a slower one.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

_Result = TypeVar("_Result")
_Arguments = ParamSpec("_Arguments")


async def outcome(future: Future[_Result]) -> _Result:
    """Await the future. If cancelled, wait for the work anyway, so that its bytes stay counted."""
    wrapped = asyncio.wrap_future(future)
    try:
        return await asyncio.shield(wrapped)
    except asyncio.CancelledError:
        await asyncio.gather(wrapped, return_exceptions=True)
        raise


class Pool:
    def __init__(self, name: str, threads: int) -> None:
        self._executor = ThreadPoolExecutor(threads, name)

    async def run(
        self,
        work: Callable[_Arguments, _Result],
        *arguments: _Arguments.args,
        **options: _Arguments.kwargs,
    ) -> _Result:
        future = self._executor.submit(work, *arguments, **options)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            if not future.cancel():  # it has begun
                await asyncio.gather(asyncio.wrap_future(future), return_exceptions=True)
            raise

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)


class Workers:
    def __init__(self) -> None:
        self.lookups = Pool("lookup", 4)
        self.scans = Pool("scan", 2)
        """Also for the pages of subscribers' copies."""
        self.listings = Pool("listing", 2)
        """For what walks a catalog."""
        self.tailing = Pool("tailer", 2)
        self.write_backs = Pool("awaiting-write-back", 1)
        """For writers that wait for a write-back, which answers all that waited at its start."""
        # These have one thread each, which also keeps their calls in order.
        self.snapshots = Pool("snapshot", 1)
        self.labels = Pool("label", 1)
        """Also deletes snapshots, so that none goes while a label is put on it."""
        self.rollbacks = Pool("rollback", 1)

    def close(self) -> None:
        for pool in vars(self).values():
            pool.close()
