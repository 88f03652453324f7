"""One writer's stream: taking its requests in as there is room, and answering them in order."""

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from ps_core import limits
from ps_core.errors import InvalidInputError, UnavailableError
from ps_core.v1 import service_pb2 as rpc
from ps_server.engine.errors import shutdown_error
from ps_server.rpc.access import model_name
from ps_server.rpc.bounds import (
    REQUEST_SECONDS,
    Budget,
    Context,
    ignore_failure,
    start_read,
    too_slow,
)
from ps_server.rpc.writes import Writes
from ps_server.shard import Shard

NOTICE_SECONDS = 2.0
_UNREAD_SECONDS = 30.0
_OLDEST_PROTOCOL = 2
_SIDE_CALL_BYTES = 256
"""A longer first request is not parsed twice to see whether it begins a side call."""


@dataclass(frozen=True)
class _Request:
    message: rpc.WriteRequest
    taken: int
    """The bytes that it holds of the budget."""
    following: "asyncio.Task[_Request | None] | None" = None
    """The next request, if that is being received already."""


class WriteStream:
    """It holds the request that is being stored, and behind a large one the next as well.

    Batches that come by side calls are received side by side, as far as the budget goes.
    """

    def __init__(self, shard: Shard, writes: Writes, budget: Budget, context: Context) -> None:
        self._shard = shard
        self._writes = writes
        self._budget = budget
        self._context = context
        self._taken = 0
        self._ahead: set[asyncio.Task[_Request | None]] = set()
        self._writer: str | None = None
        self._waits: list[str] = []
        """What the writer is being kept waiting for."""
        self._sending = asyncio.Lock()
        self._timer: asyncio.TimerHandle | None = None
        """Runs while the writer is kept waiting."""
        self._notice: asyncio.Task[None] | None = None

    async def run(self, first: bytes | None) -> None:
        if first and (ticket := _ticket_of_side_call(first)):
            return await self._writes.side_calls.serve(ticket, self._context)
        try:
            request = await self._accept(first)
            del first
            while request:
                ahead = request.following
                # Not behind a marker, which waits for other ranks, who need the budget.
                if request.taken and not ahead and not request.message.batch.HasField("cut"):
                    ahead = self._receive_ahead()
                ack = await self._answer(request)
                del request
                await self._send(ack)
                request, ahead = await (ahead or self._receive()), None
        finally:
            for task in filter(None, (self._notice, *self._ahead)):
                task.cancel()
            self._give(self._taken)

    def _receive_ahead(self) -> asyncio.Task[_Request | None]:
        task = asyncio.create_task(self._receive())
        self._ahead.add(task)
        task.add_done_callback(self._ahead.discard)
        task.add_done_callback(ignore_failure)
        return task

    async def _receive(self) -> _Request | None:
        return await self._accept(await asyncio.shield(start_read(self._context)))

    async def _accept(self, data: bytes | None) -> _Request | None:
        if data is None:
            return None
        message = rpc.WriteRequest.FromString(data)
        if not message.HasField("next_bytes"):
            _check_protocol(message)
            if len(data) > limits.UNANNOUNCED_BYTES:
                raise InvalidInputError(
                    f"a request of {len(data)} bytes came unannounced; send `next_bytes` before "
                    f"each request of over {limits.UNANNOUNCED_BYTES} bytes"
                )
            return _Request(message, 0)
        size, ticket = message.next_bytes, message.ticket
        if size > limits.MESSAGE_BYTES:
            raise InvalidInputError(f"a request may take {limits.MESSAGE_BYTES} bytes; split it")
        taken = await self._take(size)
        following = self._receive_ahead() if ticket and taken else None
        try:
            async with asyncio.timeout(REQUEST_SECONDS + size / limits.MIB):
                if ticket:
                    data = await self._writes.side_calls.fetch(ticket)
                elif (data := await asyncio.shield(start_read(self._context))) is None:
                    return None
        except TimeoutError:
            raise too_slow() from None
        message = rpc.WriteRequest.FromString(data)
        if len(data) > size or message.HasField("next_bytes"):
            raise InvalidInputError(f"a request of {size} bytes was announced, and another came")
        if ticket and (not message.HasField("batch") or message.batch.HasField("cut")):
            raise InvalidInputError("send a Hello or a marker on the stream, not by a side call")
        _check_protocol(message)
        return _Request(message, taken, following)

    async def _take(self, size: int) -> int:
        if size <= limits.UNANNOUNCED_BYTES:
            return 0
        with self._waiting("the batches of other writers"):
            taken = await self._budget.take(size)
        self._taken += taken
        return taken

    def _give(self, taken: int) -> None:
        self._taken -= taken
        self._budget.give(taken)

    async def _answer(self, request: _Request) -> rpc.Ack:
        if self._shard.stopping.is_set():
            raise shutdown_error()
        message = request.message
        if message.HasField("hello"):
            hello = message.hello
            hello.model = model_name(hello.model)
            with self._waiting("the batches of other writers"):
                ack = await self._writes.greet(hello)
            self._writer = None if ack.lost else hello.writer
        elif self._writer is None:
            raise InvalidInputError("a Write stream begins with a Hello that is accepted")
        else:
            with self._waiting("the batches of other writers"):
                ack = await self._writes.write(self._writer, message.batch)
        self._give(request.taken)
        if message.batch.write_back:
            with self._waiting("the disk to take the end of a full send"):
                await self._writes.write_back(ack)
        if self._writer and message.batch.HasField("cut"):
            with self._waiting("a snapshot, which needs every rank"):
                await self._writes.conclude_cut(self._writer, message.batch, ack)
        return ack

    @contextlib.contextmanager
    def _waiting(self, what: str) -> Iterator[None]:
        if not self._waits:
            self._timer = asyncio.get_running_loop().call_later(NOTICE_SECONDS, self._give_notice)
        self._waits.append(what)
        try:
            with self._shard.leases.attending(self._writer or ""):
                yield
        finally:
            self._waits.remove(what)
            if self._timer and not self._waits:
                self._timer.cancel()

    def _give_notice(self) -> None:
        """Tell the writer why it waits, so that it does not take this server for dead."""
        if self._notice is None or self._notice.done():
            cause = self._shard.engine.committer.stall or f"it waits for {self._waits[0]}"
            self._notice = asyncio.create_task(self._send(rpc.Ack(waiting=cause)))
            self._notice.add_done_callback(ignore_failure)
        self._timer = asyncio.get_running_loop().call_later(NOTICE_SECONDS, self._give_notice)

    async def _send(self, ack: rpc.Ack) -> None:
        try:
            async with asyncio.timeout(_UNREAD_SECONDS), self._sending:
                await self._context.write(ack)
        except TimeoutError:
            raise UnavailableError("the writer does not read its Acks") from None


def _ticket_of_side_call(first: bytes) -> bytes | None:
    """None unless the first request of a call has nothing but a ticket."""
    if len(first) > _SIDE_CALL_BYTES:
        return None
    message = rpc.WriteRequest.FromString(first)
    return None if message.WhichOneof("request") else message.ticket


def _check_protocol(message: rpc.WriteRequest) -> None:
    if message.HasField("hello") and message.hello.protocol < _OLDEST_PROTOCOL:
        raise InvalidInputError(
            f"this writer is too old: its Hello must have protocol {_OLDEST_PROTOCOL} or later; "
            "upgrade the client to release 0.2.0 or later"
        )
