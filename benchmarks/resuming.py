"""What snapshots cost a trainer, what a resume moves, and how soon a whole step is served."""

import contextlib
import random
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torchrec.inference.modules import quantize_embeddings

import serving_hooks
import trainer_hooks
from benchmarks import cores, models, stores
from benchmarks.processes import spawned
from benchmarks.report import Figure, in_turns
from benchmarks.workload import TABLES
from ps_client import Client

_SNAPSHOT_SECONDS = 10.0
_SERVED_SECONDS = 20.0


def _local_state(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """`async_save` cannot take TorchRec's ShardedTensors, so it gets their shards."""
    return {
        key: value.local_shards()[0].tensor if hasattr(value, "local_shards") else value
        for key, value in model.state_dict().items()
    }


def _train_for(seconds: float, step: Callable[[Any], None]) -> int:
    end, count = time.perf_counter() + seconds, 0
    while time.perf_counter() < end:
        step(models.fresh_features())
        count += 1
    return count


@contextlib.contextmanager
def _streaming() -> Iterator[tuple[Any, Callable[[Any], None], Any, stores.Ours]]:
    """The reference DLRM, once the server has all of it and a first snapshot."""
    model = models.sharded(models.dlrm())
    step = models.whole_step(model)
    with (
        stores.ours() as store,
        trainer_hooks.resume(model, store.server.address, timeout=600) as stream,
    ):
        step(models.fresh_features())
        stream.flush()
        stream.async_snapshot().result()
        yield model, step, stream, store


def _check(client: Client, snapshot: str, expected: dict[str, torch.Tensor]) -> None:
    for key, rows in expected.items():
        found = client.get(key.removesuffix(".weight"), range(len(rows)), snapshot=snapshot)
        assert np.array_equal(found.rows, rows), f"the snapshot has another {key}"


def pause(repeats: int) -> Iterator[Figure]:
    chance = random.Random(0)

    def ours() -> float:
        _train_for(1 + chance.random(), step)  # to any point between two sends
        started = time.perf_counter()
        future = stream.async_snapshot()
        held = time.perf_counter() - started
        small = {k: v.clone() for k, v in _local_state(model).items() if "t_cat_1." in k}
        _train_for(0.5, step)
        _check(store.client, future.result().name, small)
        return held * 1000

    def async_save() -> float:
        state = _local_state(model)
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            started = time.perf_counter()
            future = dcp.async_save(state, checkpoint_id=folder)
            held = time.perf_counter() - started
            future.result()
        return held * 1000

    with _streaming() as (model, step, stream, store):
        held = [ours() for _ in range(3 * repeats)]
        saved = [async_save() for _ in range(repeats)]
    what = "A snapshot holds the training thread"
    yield Figure(what, "ms", held, "dcp.async_save", saved, at_most=0.1)


def speed(repeats: int) -> Iterator[Figure]:
    def steps_a_second(snapshot: bool) -> float:
        started = time.perf_counter()
        future = stream.async_snapshot() if snapshot else None
        count = _train_for(_SNAPSHOT_SECONDS, step)
        assert future is None or future.result(0).whole
        return count / (time.perf_counter() - started)

    with _streaming() as (_, step, stream, store), cores.one_each(store.server.process.pid):
        _train_for(2, step)
        got = in_turns(
            repeats, alone=lambda: steps_a_second(False), ours=lambda: steps_a_second(True)
        )
    what = "Training with a snapshot every 10 s"
    yield Figure(what, "steps/s", got["ours"], "streaming alone", got["alone"], at_least=0.97)


def rows_moved(_: int) -> Iterator[Figure]:
    with _streaming() as (model, step, stream, store):
        before = {key: value.clone() for key, value in _local_state(model).items()}
        for _ in range(10):
            step(models.fresh_features())
        stream._close(600, whole=False)  # as after a crash, the server is ahead of its snapshot
        differing = 0
        for table in store.client.tables():
            if table.state_key:
                old, new = before[table.state_key], _local_state(model)[table.state_key]
                differing += table.to_rows((old != new).numpy()).any(axis=1).sum()
        with trainer_hooks.resume(model, store.server.address, timeout=600) as resumed:
            resumed.flush()
            stats = resumed.stats()
        name = f"{TABLES[1]}.weight"
        _check(store.client, None, {key: rows for key, rows in before.items() if name in key})
    moved = [stats.rows_sent + stats.rows_deleted]
    yield Figure("A resume", "rows sent", moved, "rows that differ", [differing], at_most=1.2)


def _train_and_tell(address: str, orders: Connection) -> None:
    model = models.sharded(models.dlrm())
    step, ends = models.whole_step(model), []
    with trainer_hooks.attach(model, address) as stream:
        stream.flush(600)
        orders.send(None)
        orders.recv()
        while not orders.poll():
            step(models.fresh_features())
            ends.append(time.monotonic())
        dense = {k: v.numpy() for k, v in _local_state(model).items() if "sparse_arch" not in k}
        orders.send((ends, dense))
        orders.recv()  # the order to stop
        orders.recv()  # none comes, so the stream stays open until the process is killed


def served(_repeats: int) -> Iterator[Figure]:
    """With default options on both sides, and no flush."""
    torch.set_num_threads(1)
    with stores.ours() as store, spawned(_train_and_tell, store.server.address) as (orders, _):
        model = quantize_embeddings(models.dlrm("cpu"), torch.qint8, inplace=True)
        with serving_hooks.follow(model, store.server.address) as replica:
            orders.recv()
            replica.wait_for_step(0, 600)
            orders.send(None)
            arrivals, stop = [], time.monotonic() + _SERVED_SECONDS
            while time.monotonic() < stop:
                replica.wait_for_step(len(arrivals) + 1, 60)
                arrivals.append(time.monotonic())
            orders.send(None)
            ends, dense = orders.recv()
            replica.wait_for_step(len(ends), 60)
            state = model.state_dict()
            assert all(np.array_equal(state[key], value) for key, value in dense.items())
    delays = np.subtract(arrivals, ends[: len(arrivals)])
    what = "A whole DLRM step to an int8 replica, with default options"
    yield Figure(f"{what}, longest", "s", [delays.max()], "2 s", [2], at_most=1)
    yield Figure("The same, every step", "s", delays.tolist(), "2 s", [2])
