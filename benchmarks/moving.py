"""Moves, failovers, mirrors and recovery: what readers notice, and how many rows travel."""

import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import stores
from benchmarks.processes import inspect, start_inspect
from benchmarks.report import Figure
from benchmarks.workload import DIM, FULL_ROWS, TABLES, draw, in_calls
from ps_client import Client, TableSchema, errors
from ps_core.arrays import distinct
from tests.support.servers import ServerProcess, make_fleet, start_all

ROWS = [min(rows, 100_000) for rows in FULL_ROWS]
"""0.24 GB as float32."""
_STEPS_PER_RELEASE = 5
_RELEASE_SECONDS = 5.0
_LABEL = "production"
_BOUND_SECONDS = 2.0


class _Model:
    def __init__(self, client: Client) -> None:
        self.client, self.step, self._rng = client, 0, np.random.default_rng(0)
        with client.writer() as writer:
            for name, rows in zip(TABLES, ROWS, strict=True):
                writer.declare(TableSchema(name, DIM, num_rows=rows))
                for ids in in_calls(np.arange(rows)):
                    writer.put(name, ids, self._rng.random((len(ids), DIM), np.float32), wait=True)
        client.promote(client.create_snapshot("step-0").name)

    def release(self) -> int:
        """Take some steps of the reference workload, and return how many rows they changed."""
        steps = range(self.step + 1, self.step + 1 + _STEPS_PER_RELEASE)
        drawn, self.step, changed = np.hstack([draw(step, ROWS) for step in steps]), steps[-1], 0
        with self.client.writer() as writer:
            for name, ids in zip(TABLES, map(distinct, drawn), strict=True):
                writer.put(name, ids, self._rng.random((len(ids), DIM), np.float32), self.step)
                changed += len(ids)
        self.client.promote(self.client.create_snapshot(f"step-{self.step}").name)
        return changed


@dataclass
class _Reads:
    count: int = 0
    failed: int = 0
    longest: float = 0.0

    def await_more(self) -> None:
        wanted = self.count + 20
        while self.count < wanted:
            time.sleep(0.01)


@contextmanager
def _reading(client: Client) -> Iterator[_Reads]:
    """A ranking request by label after each pause of 5 ms, from before the block until after it."""
    reads, done = _Reads(), threading.Event()

    def read() -> None:
        while not done.wait(0.005):
            ids = dict(zip(TABLES, draw(reads.count, ROWS)[:, :16], strict=True))
            began = time.perf_counter()
            try:
                found = client.get_many(ids, label=_LABEL).values()
                reads.failed += not all(each.found.all() for each in found)
            except errors.PSError:
                reads.failed += 1
            reads.longest = max(reads.longest, time.perf_counter() - began)
            reads.count += 1

    thread = threading.Thread(target=read)
    thread.start()
    try:
        reads.await_more()
        yield reads
        reads.await_more()
    finally:
        done.set()
        thread.join()


def _fleet(cleanup: ExitStack, folder: Path, size: int) -> list[ServerProcess]:
    shards: list[ServerProcess] = make_fleet(folder, [1] * size, "--cache-size", "128MiB")
    for shard in shards:
        cleanup.callback(shard.kill)
    start_all(shards)
    return shards


def move(repeats: int) -> Iterator[Figure]:
    """From two shards to three, while releases go on. The next repeat moves on to two."""
    runs = []
    with stores.scratch() as folder, ExitStack() as cleanup:
        home = _fleet(cleanup, folder, 2)
        model = _Model(client := cleanup.enter_context(Client(home[0].address, timeout=120)))
        for _ in range(repeats):
            away = _fleet(cleanup, folder, 5 - len(home))
            with _reading(client) as reads:
                with start_inspect(
                    home[0].address, "move", "--yes", "--to", away[0].address
                ) as mover:
                    while mover.poll() is None:
                        model.release()
                        with suppress(subprocess.TimeoutExpired):
                            mover.wait(_RELEASE_SECONDS)
                assert mover.returncode == 0
            assert len(client.placement()) == len(away)
            for shard in home:
                shard.kill()
            home = away
            runs.append(reads)
    answered, counts = [float(r.count - r.failed) for r in runs], [float(r.count) for r in runs]
    what = "Reads by label that succeed during a move"
    yield Figure(what, "reads", [sum(answered)], "all", [sum(counts)], at_least=1)
    what, longest = "The longest read during a move", [reads.longest for reads in runs]
    yield Figure(what, "s", [max(longest)], "the bound", [_BOUND_SECONDS], at_most=1)


def mirror(repeats: int) -> Iterator[Figure]:
    """From two shards to three. The failovers are from a shard that is killed, and that hangs."""
    sent, changed, longest = [], [], []
    with stores.scratch() as folder, ExitStack() as cleanup:
        home, copy = _fleet(cleanup, folder, 2), _fleet(cleanup, folder, 3)
        model = _Model(cleanup.enter_context(Client(home[0].address)))
        inspect(home[0].address, "mirror", "--to", copy[0].address)
        for _ in range(repeats):
            changed.append(float(model.release()))
            sent.append(float(inspect(home[0].address, "mirror", "--to", copy[0].address)["rows"]))
            for fail, mend in ((home[1].kill, home[1].start), (home[1].pause, home[1].resume)):
                with (
                    Client(home[0].address, fallback=copy[0].address) as client,
                    _reading(client) as reads,
                ):
                    fail()
                mend()
                assert not reads.failed
                longest.append(reads.longest)
    what = "Rows that a mirror sends for a release"
    yield Figure(what, "rows", sent, "those that changed", changed, at_most=1.2)
    what = "The longest read during a failover"
    yield Figure(what, "s", [max(longest)], "the bound", [_BOUND_SECONDS], at_most=1)


def recover(repeats: int) -> Iterator[Figure]:
    """The backup has two releases."""
    sent = []
    with stores.scratch() as folder, ExitStack() as cleanup:
        shards = _fleet(cleanup, folder, 4)
        model = _Model(client := cleanup.enter_context(Client(shards[0].address)))
        inspect(shards[0].address, "backup", folder / "backup")
        model.release()
        inspect(shards[0].address, "backup", folder / "backup")
        for shard in (shards[at % len(shards)] for at in range(repeats)):
            shard.wipe()
            shard.start()
            sent.append(float(inspect(shards[0].address, "recover", folder / "backup")["rows"]))
            assert [client.count(name) for name in TABLES] == ROWS
    what = "Rows that `recover` sends for one lost shard of four"
    yield Figure(what, "rows", sent, "the model's", [float(sum(ROWS))], at_most=0.3)
