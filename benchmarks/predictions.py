"""What following costs the predictions of an int8 DLRM, while its trainer streams."""

import itertools
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

import numpy as np
import torch
from torchrec import KeyedJaggedTensor
from torchrec.inference.modules import quantize_embeddings

import serving_hooks
import trainer_hooks
from benchmarks import cores, models, stores
from benchmarks.processes import spawned
from benchmarks.report import Figure
from benchmarks.workload import CAPPED_ROWS, TABLES, draw

_CANDIDATES = 128
_LOADS = {"half": 1.0, "all": 0.0}
"""For each share of its time that a replica predicts: the gap after one, over its length."""
_TURN_SECONDS = 3.0


def _requests(candidates: int) -> Iterator[tuple[torch.Tensor, KeyedJaggedTensor]]:
    lengths = torch.ones(len(TABLES) * candidates, dtype=torch.int32)
    for seed in itertools.count(1 << 40):
        ids = torch.from_numpy(draw(seed, CAPPED_ROWS)[:, :candidates].reshape(-1))
        yield torch.rand(candidates, 13), KeyedJaggedTensor(TABLES, ids, lengths=lengths)


def _train(address: str, orders: Connection) -> None:
    """The trainer's process. It trains all the time, and starts or stops streaming when told."""
    model = models.sharded(models.dlrm())
    step = models.whole_step(model)
    stream = None
    while True:
        step(models.fresh_features())
        if orders.poll():
            if orders.recv() == "attach":
                stream = trainer_hooks.attach(model, address, full_send=False)
                stream.flush()
            else:
                stream.close()
            orders.send(stream.step)


def _replica_model() -> torch.nn.Module:
    model = models.dlrm()
    model.sparse_arch.to_empty(device="cpu")
    return quantize_embeddings(model, torch.qint8, inplace=True)


def _milliseconds(predict: Callable[[], object], gap: float, seconds: float) -> list[float]:
    """Each from when it was due, so that waiting for the core or the GIL counts."""
    taken, end = [], time.perf_counter() + seconds
    while (due := time.perf_counter() + gap) < end:
        if gap:
            time.sleep(gap)
        predict()
        taken.append((time.perf_counter() - due) * 1000)
    return taken


def while_following(repeats: int) -> Iterator[Figure]:
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    got: dict[tuple[str, str], list[float]] = defaultdict(list)
    rates = []

    def ask(order: str) -> int:
        orders.send(order)
        return orders.recv()

    def predict() -> None:
        model(*next(ready))

    def measure(state: str) -> None:
        for load, gap in _LOADS.items():
            got[state, load].append(
                np.percentile(_milliseconds(predict, gap * usual, _TURN_SECONDS), 99)
            )

    with (
        stores.ours() as store,
        cores.one_each(server := store.server.process.pid),
        spawned(_train, store.server.address) as (orders, trainer),
    ):
        cores.pin(trainer, os.sched_getaffinity(server))
        model = _replica_model()
        ready = itertools.cycle(list(itertools.islice(_requests(_CANDIDATES), 100)))
        usual = float(np.median(_milliseconds(predict, 0, 0.5))) / 1000
        ask("attach")
        with serving_hooks.follow(model, store.server.address) as replica:
            replica.wait_until_ready()
            for turn in range(repeats):
                if turn:
                    ask("attach")
                replica.wait_for_step(1)
                rows, started = replica.stats().rows_applied, time.perf_counter()
                measure("following")
                rows = replica.stats().rows_applied - rows
                rates.append(rows / (time.perf_counter() - started) / 1000)
                assert replica.stats().lag_seconds < 2, "the replica does not keep up"
                replica.wait_for_step(ask("close"))
                measure("idle")
    for load in _LOADS:
        what = f"Prediction p99 at {np.median(rates):.0f} k rows/s, predicting {load} the time"
        yield Figure(what, "ms", got["following", load], "idle", got["idle", load], at_most=1.5)
