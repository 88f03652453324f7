"""One LookupStream call: answering its requests in turn, and ending it once it is idle."""

import asyncio

from ps_core import limits
from ps_core.errors import InvalidInputError
from ps_core.v1 import service_pb2 as rpc
from ps_server.rpc.access import check_here
from ps_server.rpc.bounds import Budget, Context, ignore_failure, read_message
from ps_server.rpc.lookups import Lookups
from ps_server.shard import Shard

IDLE_SECONDS = 10.0
"""A stream that has had no request for between one and two of these gives up its seat."""


class LookupStream:
    """One task reads and answers, while `run` watches it, so that a lookup needs no timer.

    That task is never cancelled while it reads, since gRPC would leak the message. Ending the call
    ends the read.
    """

    def __init__(self, shard: Shard, lookups: Lookups, budget: Budget, context: Context) -> None:
        self._shard = shard
        self._lookups = lookups
        self._budget = budget
        self._context = context
        self._held = 0
        self._answered = 0
        self._reading = False
        self._ended = False

    async def run(self, first: bytes | None) -> None:
        serving = asyncio.create_task(self._serve(first))
        stopping = asyncio.create_task(self._shard.stopping.wait())
        try:
            while not serving.done():
                answered = self._answered
                watched = [serving] if stopping.done() else [serving, stopping]
                await asyncio.wait(
                    watched, timeout=IDLE_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
                is_due = stopping.done() or answered == self._answered
                if self._reading and is_due:
                    return
            serving.result()
        finally:
            self._ended = True
            stopping.cancel()
            serving.add_done_callback(ignore_failure)
            if not self._reading and serving.cancel():
                await asyncio.wait([serving])  # the seat stays taken while a worker is busy

    async def _serve(self, data: bytes | None) -> None:
        while data is not None and not self._ended:
            await self._answer(data)
            self._answered += 1
            data = None if self._shard.stopping.is_set() else await self._read()

    async def _read(self) -> bytes | None:
        # This read takes no turn at an `Intake`, because an idle stream would hold its turn. So
        # only the seats bound what gRPC takes in here, at up to MESSAGE_BYTES for each stream.
        self._reading = True
        try:
            return await read_message(self._context)
        finally:
            self._reading = False

    async def _answer(self, data: bytes) -> None:
        if len(data) > limits.UNANNOUNCED_BYTES:
            raise InvalidInputError(
                f"a request on a LookupStream may take {limits.UNANNOUNCED_BYTES} bytes, and this "
                f"one takes {len(data)}; send it as a Lookup call"
            )
        request = rpc.LookupRequest.FromString(data)
        check_here(self._shard, request, self._context)
        try:
            await self._context.write(await self._lookups.answer(request, self._hold))
        finally:
            self._budget.give(self._held)
            self._held = 0

    async def _hold(self, size: int) -> None:
        self._held = await self._budget.take(size)
