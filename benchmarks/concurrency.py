"""Many callers share one client whose shards are far away, against one caller."""

import asyncio
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np

from benchmarks import stores
from benchmarks.distance import delayed
from benchmarks.report import Figure, in_turns
from benchmarks.workload import DIM
from ps_client import Client, TableSchema, aio
from tests.support.servers import ServerProcess, free_port, start_all

_ROUND_TRIP_SECONDS = 0.04
_CALLERS = 64
_CALLS = 50
"""The calls that each caller makes in a turn."""
_IDS = np.arange(16)
_ROWS = np.random.default_rng(0).standard_normal((len(_IDS), DIM), np.float32)


@contextmanager
def _distant_fleet(count: int) -> Iterator[str]:
    """The address of shards that know each other by their delaying proxies."""
    with ExitStack() as stack:
        folder, ports = stack.enter_context(stores.scratch()), [free_port() for _ in range(count)]
        addresses = [
            stack.enter_context(delayed(f"127.0.0.1:{port}", _ROUND_TRIP_SECONDS)) for port in ports
        ]
        fleet = ",".join(f"{address}=1" for address in addresses)
        shards = [
            ServerProcess(folder / str(index), "--fleet", fleet, "--shard", str(index), port=port)
            for index, port in enumerate(ports)
        ]
        for shard in shards:
            stack.callback(shard.kill)
        start_all(shards)
        with Client(addresses[0]) as client, client.writer() as writer:
            writer.declare(TableSchema("t", DIM))
            writer.put("t", _IDS, _ROWS)
            assert len(set(client.placement().shard_of(_IDS))) == count
        yield addresses[0]


def _from_threads(client: Client, callers: int) -> float:
    """Calls a second."""

    def read(calls: int) -> None:
        for _ in range(calls):
            found = client.get("t", _IDS)
        assert np.array_equal(found.rows, _ROWS)

    with ThreadPoolExecutor(callers) as threads:
        list(threads.map(read, [2] * callers))
        started = time.perf_counter()
        list(threads.map(read, [_CALLS] * callers))
        return callers * _CALLS / (time.perf_counter() - started)


async def _from_tasks(address: str, callers: int) -> float:
    """Calls a second."""

    async def read(calls: int) -> None:
        for _ in range(calls):
            found = await client.get("t", _IDS)
        assert np.array_equal(found.rows, _ROWS)

    async with aio.Client(address) as client:
        await read(1)
        await asyncio.gather(*map(read, [2] * callers))
        started = time.perf_counter()
        await asyncio.gather(*map(read, [_CALLS] * callers))
        return callers * _CALLS / (time.perf_counter() - started)


def _on_a_loop(address: str, callers: int) -> float:
    return asyncio.run(_from_tasks(address, callers))


def at_a_distance(repeats: int) -> Iterator[Figure]:
    for count, where in ((1, "one shard"), (2, "two shards")):
        with _distant_fleet(count) as address, Client(address) as client:
            got = in_turns(
                repeats,
                threads=partial(_from_threads, client, _CALLERS),
                thread=partial(_from_threads, client, 1),
                tasks=partial(_on_a_loop, address, _CALLERS),
                task=partial(_on_a_loop, address, 1),
            )
        for one in ("thread", "task"):
            what = f"{len(_IDS)} ids from {_CALLERS} {one}s, {where} at a 40 ms round trip"
            yield Figure(what, "calls/s", got[f"{one}s"], f"one {one}", got[one], at_least=40)
