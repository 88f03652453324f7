"""Backups in a folder: what a second one costs, a replica's start from one, and their memory."""

import shutil
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import stores
from benchmarks.processes import peak_of_inspect
from benchmarks.report import Figure, in_turns
from benchmarks.workload import CALL_ROWS, DIM, FULL_ROWS, TABLES, in_calls
from ps_client import Client, TableSchema
from ps_client.sources.fleet import FleetSource
from ps_core.arrays import Array

ROWS = [min(rows, 250_000) for rows in FULL_ROWS]
"""0.54 GB as float32."""
_CHANGED = 0.01
_SMALL_ROWS = 500_000


class _Model:
    def __init__(self, client: Client) -> None:
        self.client, self.step, self._rng = client, 0, np.random.default_rng(0)
        self.weights: dict[str, Array] = {
            name: np.zeros((rows, DIM), np.float32) for name, rows in zip(TABLES, ROWS, strict=True)
        }

    def train(self, share: float) -> None:
        """Change that share of each table's rows, drawn evenly, and take a snapshot."""
        self.step += 1
        with self.client.writer() as writer:
            for name, weight in self.weights.items():
                writer.declare(TableSchema(name, DIM, num_rows=len(weight)))
                chosen = np.sort(self._rng.permutation(len(weight))[: round(share * len(weight))])
                for ids in in_calls(chosen):
                    weight[ids] = self._rng.random((len(ids), DIM), np.float32)
                    writer.put(name, ids, weight[ids], self.step, wait=True)
            writer.advance(self.step)
        self.client.create_snapshot(f"step-{self.step}")


def _back_up(store: stores.Ours, folder: Path) -> tuple[float, float]:
    """Seconds, and megabytes by which the folder has grown."""

    def size() -> int:
        return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())

    before, started = size(), time.perf_counter()
    store.back_up(folder)
    return time.perf_counter() - started, (size() - before) / 1e6


def after_a_change(repeats: int) -> Iterator[Figure]:
    full, later = [], []
    with stores.ours() as store, stores.scratch() as scratch:
        model, folder = _Model(store.client), scratch / "backups"
        model.train(1)
        for _ in range(repeats):
            shutil.rmtree(folder, ignore_errors=True)
            store.settle()
            full.append(_back_up(store, folder))
            model.train(_CHANGED)
            store.settle()
            later.append(_back_up(store, folder))
        with Client(store.server.address, "restored") as restored:
            peak_of_inspect(restored, "import", folder)
            for name, weight in model.weights.items():
                assert np.array_equal(restored.get(name, np.arange(len(weight))).rows, weight)
    what = "A backup after 1% of the rows changed"
    for at, unit, most in ((1, "MB", 0.03), (0, "s", 0.15)):
        ours, theirs = ([each[at] for each in samples] for samples in (later, full))
        yield Figure(what, unit, ours, "a full one", theirs, at_most=most)


def replica_start(repeats: int) -> Iterator[Figure]:
    """The backup has a base and changes, and the shard is another 1% of the rows ahead."""
    import torch

    import serving_hooks

    torch.set_num_threads(1)
    tables = zip(TABLES, ROWS, strict=True)
    served = torch.nn.ModuleDict({name: torch.nn.Embedding(rows, DIM) for name, rows in tables})
    with stores.ours() as store, stores.scratch() as folder:
        model = _Model(store.client)
        for share in (1, _CHANGED):
            model.train(share)
            _back_up(store, folder)
        model.train(_CHANGED)
        store.settle()

        def start(label: str | None, start_from: Path | None) -> float:
            for weight in served.parameters():
                weight.detach().zero_()
            started, address = time.perf_counter(), store.server.address
            with serving_hooks.follow(served, address, label=label, start_from=start_from) as it:
                it.wait_until_ready()
                seconds = time.perf_counter() - started
                assert not it.stats().errors, it.stats().last_error
            for name, weight in model.weights.items():
                assert np.array_equal(served[name].weight.detach(), weight)
            return sum(ROWS) / seconds / 1000

        for how, label in (("live", None), ("on a label", "latest")):
            got = in_turns(
                repeats,
                backup=lambda label=label: start(label, folder),
                shard=lambda label=label: start(label, None),
            )
            what = f"A replica's start from a backup, {how}"
            yield Figure(what, "k rows/s", got["backup"], "from a shard", got["shard"], at_least=2)


def memory(_repeats: int) -> Iterator[Figure]:
    """One table, so that nothing is bounded merely by a table's end. It runs once."""
    peaks, rows = defaultdict(list), np.random.default_rng(0).random((CALL_ROWS, DIM), np.float32)
    for count in (10 * _SMALL_ROWS, _SMALL_ROWS):
        with stores.ours() as store, stores.scratch() as folder:
            client = store.client
            client.create_table("t", DIM)
            for step, stride in ((1, 1), (2, round(1 / _CHANGED))):
                with client.writer() as writer:
                    for start in range(0, count, CALL_ROWS):
                        ids = np.arange(start, start + CALL_ROWS, stride)
                        writer.put("t", ids, rows[: len(ids)] + step, step, wait=True)
                client.create_snapshot(f"step-{step}")
                peaks["backup", count].append(peak_of_inspect(client, "backup", folder))
            with Client(client.address, "restored") as restored:
                peaks["import", count].append(peak_of_inspect(restored, "import", folder))
                assert FleetSource.of(restored).digest("t") == FleetSource.of(client).digest("t")
    for command in ("backup", "import"):
        large, small = ([max(peaks[command, n])] for n in (10 * _SMALL_ROWS, _SMALL_ROWS))
        what = f"Peak memory of {command}, 5 M rows"
        yield Figure(what, "MiB", large, "0.5 M", small, at_most=1.1)
