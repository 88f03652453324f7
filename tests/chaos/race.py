"""Two runs of several ranks that start together on a fleet, and want the same tables."""

import contextlib
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ps_client import TableSchema, errors

RUNS = (1, 2)
_IDS = np.arange(120)


class Race:
    """With `apart`, each rank has a table to itself, as under table-wise sharding."""

    def __init__(self, fleet, rng, cleanup: contextlib.ExitStack, *, apart):
        ranks, model = rng.randint(2, 4), f"race-{rng.getrandbits(64)}"
        self._rng, self._steps = rng, itertools.count(1)
        self._began = time.monotonic()
        self._tables = [f"t{rank}" for rank in range(ranks)]
        self._client = cleanup.enter_context(fleet.client(model=model))
        cleanup.callback(lambda: [self._client.drop_table(t.name) for t in self._client.tables()])
        self._pool = cleanup.enter_context(ThreadPoolExecutor(len(RUNS) * ranks))
        self._shares = {}
        for run in RUNS:
            takeover, order = rng.random() < 0.25, rng.sample(self._tables, ranks)
            for rank in range(ranks):
                client = cleanup.enter_context(fleet.client(model=model))
                writer = client.writer(str(run), rank=rank, world_size=ranks, takeover=takeover)
                share = ([order[rank]], _IDS) if apart else (order, _IDS[rank::ranks])
                self._shares[writer] = share
        cleanup.callback(lambda: list(self._pool.map(_abandon, self._shares)))

    def _write(self, writer, step, delay):
        time.sleep(delay)
        tables, ids = self._shares[writer]
        try:
            for table in tables:
                writer.declare(TableSchema(table, 2))
            for table in tables:
                writer.put(table, ids, np.float32([[int(writer.run), step]] * len(ids)), step)
            writer.flush(max(0.4, (time.monotonic() - self._began) / 4))  # for a busy machine
        except errors.FlushTimeoutError:
            return "waiting"
        except errors.FencedError:
            return "fenced"
        return "written"

    def step(self):
        """Every rank writes its rows. Gives the step and, for each run, what its ranks met."""
        step, spread = next(self._steps), self._rng.choice([0, 0.005, 0.03])
        calls = {
            writer: self._pool.submit(self._write, writer, step, self._rng.uniform(0, spread))
            for writer in self._rng.sample(list(self._shares), len(self._shares))
        }
        return step, {
            run: {call.result() for writer, call in calls.items() if writer.run == str(run)}
            for run in RUNS
        }

    def stored(self):
        """Each (run, step) that some row holds. A missing row counts as (0, 0)."""
        rows = np.concatenate([self._client.get(table, _IDS).rows for table in self._tables])
        return set(map(tuple, rows.astype(int).tolist()))


def _abandon(writer):
    with contextlib.suppress(errors.PSError):
        writer.close(0.1)
