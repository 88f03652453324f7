"""What one rank costs a shard, in a small run and in a large one. The ranks speak the proto."""

import asyncio
import contextlib
import resource
import uuid
from collections.abc import Awaitable, Callable

import grpc
import numpy as np

from benchmarks.peers import OWN_CONNECTION, cpu_seconds
from benchmarks.workload import DIM, TABLES, scattered
from ps_core import wire
from ps_core.v1 import service_pb2 as rpc
from ps_core.v1.service_pb2_grpc import TrainingParameterServerServiceStub
from tests.support.raw import raw_change
from tests.support.servers import ServerProcess

_ROWS = 8
_AT_ONCE = 64
"""Alike for all sizes of run, or the larger would gain from larger groups of commits."""


class _Rank:
    """A connection and a Write stream, which stay open as a trainer's do."""

    def __init__(self, address: str, model: str, rank: int, world_size: int) -> None:
        schemas = [{"name": name, "dim": DIM, "dtype": "DATA_TYPE_FLOAT32"} for name in TABLES]
        self._hello = rpc.Hello(
            model=model,
            run="job",
            writer=uuid.uuid4().hex,
            rank=rank,
            world_size=world_size,
            protocol=wire.PROTOCOL,
            claims=[{"schema": schema, "declare": True, "load": 1} for schema in schemas],
        )
        ids, rows = scattered(rank * _ROWS, (rank + 1) * _ROWS), np.ones((_ROWS, DIM))
        self._batch = rpc.Batch(changes=[raw_change(name, ids, rows) for name in TABLES])
        self.channel = grpc.aio.insecure_channel(address, OWN_CONNECTION)
        self.step = 0

    async def _ask(self, **request: object) -> rpc.Ack:
        await self._stream.write(rpc.WriteRequest(**request))
        return await self._stream.read()

    async def join(self) -> None:
        self._stream = TrainingParameterServerServiceStub(self.channel).Write()
        await self._ask(hello=self._hello)

    async def send(self) -> None:
        """The first batch is the rank's whole full send."""
        self._batch.sequence = self._batch.step = self._batch.sequence + 1
        for change in self._batch.changes:
            change.load, change.ends_load = 1, self._batch.sequence == 1
        ack = await self._ask(batch=self._batch)
        assert ack.sequence == self._batch.sequence
        self.step = ack.progress.step

    async def close(self) -> None:
        await self._ask(batch=rpc.Batch(sequence=self._batch.sequence + 1, close=True))


async def _launch(server: ServerProcess, size: int) -> tuple[float, float]:
    model, turns = uuid.uuid4().hex, asyncio.Semaphore(_AT_ONCE)

    async def in_turn(action: Awaitable[None]) -> None:
        async with turns:
            await action

    async def cpu_for_each(action: Callable[[_Rank], Awaitable[None]]) -> float:
        before = cpu_seconds(server.process.pid)
        await asyncio.gather(*(in_turn(action(rank)) for rank in ranks))
        return (cpu_seconds(server.process.pid) - before) / size * 1000

    async with contextlib.AsyncExitStack() as cleanup:
        ranks = [_Rank(server.address, model, number, size) for number in range(size)]
        for rank in ranks:
            cleanup.push_async_callback(rank.channel.close)
        join = await cpu_for_each(_Rank.join)
        await cpu_for_each(_Rank.send)
        batch = await cpu_for_each(_Rank.send)
        assert max(rank.step for rank in ranks) == 2
        await cpu_for_each(_Rank.close)
    return join, batch


def allow_many_connections() -> None:
    """For this process, and the servers that it starts."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def launch(server: ServerProcess, size: int, times: int = 1) -> tuple[float, float]:
    """Milliseconds of the server's CPU for one rank's join, and for one batch: means of `times`."""

    async def launches() -> list[tuple[float, float]]:
        return [await asyncio.wait_for(_launch(server, size), 600) for _ in range(times)]

    join, batch = np.mean(asyncio.run(launches()), axis=0)
    return float(join), float(batch)
