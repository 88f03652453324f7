"""Reading a whole table out of RocksDB, in each of our ways, against rocksdict's iterator."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import safetensors.numpy
import torch

import trainer_hooks
from benchmarks import stores
from benchmarks.report import Figure, in_turns
from benchmarks.workload import DIM, Writes
from ps_client import Client, events
from ps_client.sources.fleet import FleetSource
from ps_core.arrays import Array
from ps_core.quantize import encode_rows
from ps_tools.formats.export import export_model
from ps_tools.formats.kinds import format_for

_ROWS = 1 << 20
_CACHE = 32 << 20
"""An eighth of the rows."""
_TABLE = "table"
_TARGETS = {
    "Scan": 0.5,
    "A subscriber's copy in int8": 0.5,
    "Restore": 0.42,
    "Export to safetensors": 0.38,
}


def _model(weights: Array) -> torch.nn.Module:
    table = torch.nn.Embedding.from_pretrained(torch.from_numpy(weights), freeze=False)
    return torch.nn.ModuleDict({_TABLE: table})


def _iterate(rocks: stores.Rocks) -> None:
    count = 0
    for _key, _value in rocks.db.items():
        count += 1
    assert count == _ROWS


def _scan(client: Client, weights: Array) -> None:
    count = 0
    for batch in client.scan(_TABLE):
        count += len(batch)
    assert count == _ROWS and np.array_equal(batch.rows, weights[batch.ids])


def _copy(client: Client, weights: Array) -> None:
    count = 0
    with client.subscribe(encoding="int8") as subscription:
        while not isinstance(event := next(subscription), events.CopyFinished):
            if isinstance(event, events.Changes):
                count += len(batch := event.batch)
    assert count == _ROWS and np.array_equal(batch.rows, encode_rows(weights[batch.ids], "int8"))


def _export(client: Client, path: Path) -> None:
    source, format_ = FleetSource.of(client).without_state(), format_for(path, None)
    export_model(source, path, format_, lambda *_: lambda _: None, overwrite=True)


def _thousands_a_second(read: Callable[[], object]) -> float:
    started = time.perf_counter()
    read()
    return _ROWS / (time.perf_counter() - started) / 1000


def whole_table(repeats: int) -> Iterator[Figure]:
    writes = Writes([(0, ids) for ids in np.split(np.arange(_ROWS), _ROWS // 2048)])
    weights = np.concatenate([writes.values(call) for call in range(len(writes.calls))])
    restored = np.ones((_ROWS, DIM), np.float32)
    with (
        stores.ours(f"--cache-size={_CACHE}") as ours,
        stores.in_process_rocksdict(_CACHE) as rocks,
        stores.scratch() as folder,
    ):
        client, address = ours.client, ours.server.address
        with trainer_hooks.attach(_model(weights), address) as stream:
            stream.flush(600)
        ours.write_back()
        ours.settle()
        rocks.write(writes)
        rocks.db.compact_range(None, None)
        tensors, parquet = folder / "rows.safetensors", folder / "rows.parquet"
        reads = {
            "rocksdict": partial(_iterate, rocks),
            "Scan": partial(_scan, client, weights),
            "A subscriber's copy in int8": partial(_copy, client, weights),
            "Restore": partial(trainer_hooks.restore, _model(restored), address, progress=False),
            "Export to safetensors": partial(_export, client, tensors),
            "Export to Parquet": partial(_export, client, parquet),
        }
        for warm_up in list(reads.values())[:3]:  # both sides read from the page cache
            warm_up()
        timed = {what: partial(_thousands_a_second, read) for what, read in reads.items()}
        got = in_turns(repeats, **timed)
        assert np.array_equal(restored, weights)
        assert np.array_equal(safetensors.numpy.load_file(tensors)[f"{_TABLE}.weight"], weights)
        values = pq.read_table(parquet)["values"].combine_chunks().flatten()
        assert np.array_equal(values, weights.reshape(-1))
    theirs = got.pop("rocksdict")
    for what, rates in got.items():
        yield Figure(what, "k rows/s", rates, "rocksdict's iterator", theirs, _TARGETS.get(what))
