"""From the end of a training step to its rows being visible in an int8 replica."""

import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

import numpy as np
import redis
import torch
from torchrec.inference.modules import quantize_embeddings

import serving_hooks
import trainer_hooks
from benchmarks import models, stores
from benchmarks.processes import spawned
from benchmarks.report import Figure, in_turns
from benchmarks.workload import CAPPED_ROWS, DIM, TABLES
from ps_client import Client, Placement, RowBatch, TableSchema
from ps_core.arrays import distinct
from serving_hooks.follower.status import Status
from serving_hooks.replica.discovery import find_destinations

_STEPS = 60
_PAUSE_SECONDS = 0.03


def _train(address: str, redis_port: int, orders: Connection) -> None:
    """The trainer's process. It does one step when told, and later says when that ended."""
    model = models.sharded(models.Bags())
    step, relay = models.embedding_step(model), redis.Redis("127.0.0.1", redis_port, protocol=2)
    tables = model.module.bags.embedding_bags
    weights = [tables[name].weight.detach().numpy() for name in TABLES]
    stream, ended, features = None, 0.0, None
    while order := orders.recv():
        if order == "attach":
            stream = trainer_hooks.attach(model, address, every_steps=1, full_send=False)
            stream.flush()
            orders.send(None)
        elif order == "close":
            stream.close()
            orders.send(None)
        elif order == "report":
            orders.send(ended)
        elif order == "rows":
            ids = features.values().view(len(TABLES), -1).numpy()
            orders.send((features, np.hstack([t[i] for t, i in zip(weights, ids, strict=True)])))
        else:
            step(features := models.fresh_features())
            ended = time.monotonic()
        if order == "relay":
            entry = {}
            for number, drawn in enumerate(features.values().view(len(TABLES), -1).numpy()):
                ids = distinct(drawn)
                entry[number] = ids.tobytes() + weights[number][ids].tobytes()
            relay.xadd("rows", entry, maxlen=8, approximate=False)


def _relay_into(model: torch.nn.Module, port: int) -> Callable[[int], None]:
    """Apply the stream's next entry with the replica's own code."""
    relay, last = redis.Redis("127.0.0.1", port, protocol=2), b"0"
    by_table = {each.name.rpartition(".")[2]: each for each in find_destinations(model, ())}
    for name, rows in zip(TABLES, CAPPED_ROWS, strict=True):
        by_table[name].status = Status(Client(), "relay")  # which never connects
        by_table[name].describe(TableSchema(name, DIM, num_rows=rows), Placement())

    def apply(_: int) -> None:
        nonlocal last
        [[_, [(last, entry)]]] = relay.xread({"rows": last}, count=1, block=4000)
        for number, data in entry.items():
            ids = np.frombuffer(data, np.int64, len(data) // (8 + 4 * DIM))
            rows = np.frombuffer(data, np.float32, offset=ids.nbytes).reshape(-1, DIM)
            for write in by_table[TABLES[int(number)]].prepare(
                RowBatch(ids, rows, ids), "exact", 0
            ):
                write()

    return apply


def to_replica(repeats: int) -> Iterator[Figure]:
    torch.set_num_threads(1)
    model = quantize_embeddings(models.Bags("cpu"), torch.qint8, inplace=True)

    medians: dict[str, list[float]] = {"stream": [], "relay": []}

    def ask(order: str) -> object:
        orders.send(order)
        return orders.recv()

    def p99(order: str, wait_for_step: Callable[[int], None]) -> float:
        delays = []
        for step in range(1, _STEPS + 6):
            time.sleep(_PAUSE_SECONDS)
            orders.send(order)
            wait_for_step(step)
            delays.append(time.monotonic() - ask("report"))
        features, rows = ask("rows")
        error = np.abs(model(features).numpy() - rows).max()
        assert error <= np.ptp(rows) / 255, "the replica lacks the last step"
        medians[order].append(float(np.median(delays[5:])) * 1000)
        return float(np.percentile(delays[5:], 99)) * 1000

    def ours() -> float:
        ask("attach")
        with serving_hooks.follow(model, store.server.address) as replica:
            replica.wait_for_step(0, 120)
            figure = p99("stream", replica.wait_for_step)
        ask("close")
        return figure

    with (
        stores.ours() as store,
        stores.valkey() as relay,
        spawned(_train, store.server.address, relay.port) as (orders, _),
    ):
        apply = _relay_into(model, relay.port)
        got = in_turns(repeats, ours=ours, redis=lambda: p99("relay", apply))
    what = "Step to int8 replica, p99"
    yield Figure(what, "ms", got["ours"], "a Valkey Stream", got["redis"], at_most=1.5)
    yield Figure("The same, median", "ms", medians["stream"], "a Valkey Stream", medians["relay"])
