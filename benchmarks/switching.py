"""An int8 DLRM on a label, which moves between two snapshots that differ in 1% of the rows."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torchrec import KeyedJaggedTensor
from torchrec.inference.modules import quantize_embeddings

import serving_hooks
from benchmarks import models, stores
from benchmarks.report import Figure
from benchmarks.workload import DIM, FULL_ROWS, TABLES, in_calls
from ps_client import Client
from ps_core.arrays import Array, Ids
from ps_core.quantize import SCALE_BIAS_BYTES, encode_rows
from tests.support.inference import publish, table_name

ROWS = [min(rows, 550_000) for rows in FULL_ROWS]
"""1.08 GB as float32."""
_CHANGED = 0.01
_REQUEST = 16

_Changes = dict[str, tuple[Ids, Array]]


def _load(checkpoint: Path) -> torch.nn.Module:
    """The quickest ordinary way: mapped from the page cache, with no initialization and no copy."""
    model = models.dlrm("meta", ROWS)
    model.load_state_dict(torch.load(checkpoint, mmap=True), assign=True)
    return quantize_embeddings(model, torch.qint8, inplace=True)


def _two_snapshots(client: Client, checkpoint: Path) -> tuple[_Changes, int]:
    """Returns the tables' changed rows, and how many rows differ with the dense layers'."""
    state, rng, changes = models.dlrm("cpu", ROWS).state_dict(), np.random.default_rng(0), {}
    weights = {name: state[table_name(name) + ".weight"].numpy() for name in TABLES}
    dense = {key: value for key, value in state.items() if ".embedding_bags." not in key}
    with client.writer() as writer:
        for name, weight in weights.items():
            client.create_table(table_name(name), DIM, num_rows=len(weight))
            for ids in in_calls(np.arange(len(weight))):
                writer.put(table_name(name), ids, weight[ids], 1, wait=True)
        publish(writer, dense, 1)
        client.create_snapshot("old")
        for name, weight in weights.items():
            ids = np.sort(rng.choice(len(weight), round(_CHANGED * len(weight)), replace=False))
            weight[ids] += rng.standard_normal((len(ids), DIM), np.float32)
            writer.put(table_name(name), ids, weight[ids], 2)
            changes[name] = ids, np.roll(encode_rows(weight[ids], "int8"), SCALE_BIAS_BYTES, axis=1)
        for value in dense.values():
            value += 0.001
        publish(writer, dense, 2)
        client.create_snapshot("new")
    torch.save(state, checkpoint)
    dense_rows = sum(table.num_rows or 0 for table in client.tables() if table.kind != "embedding")
    return changes, dense_rows + sum(len(ids) for ids, _ in changes.values())


def _scatter(model: torch.nn.Module, changes: _Changes, dense: dict[str, torch.Tensor]) -> float:
    """Milliseconds to assign the same rows, already quantized, to a model that nobody uses."""
    state = model.state_dict()
    tables = {name: state[table_name(name) + ".weight"].numpy() for name in TABLES}
    started = time.perf_counter()
    for name, (ids, rows) in changes.items():
        tables[name][ids, : rows.shape[1]] = rows
    for key, value in dense.items():
        state[key].copy_(value)
    return (time.perf_counter() - started) * 1000


def _promote(client: Client, replica: serving_hooks.Replica, name: str) -> float:
    """Milliseconds until it is served."""
    started = time.perf_counter()
    client.promote(name)
    replica.wait_for_snapshot(name)
    return (time.perf_counter() - started) * 1000


def _switch(
    client: Client, replica: serving_hooks.Replica, model: torch.nn.Module, name: str
) -> tuple[float, float, float]:
    """Beside predictions: ms until it is served, of the longest wait, and of the slowest one."""
    lengths = torch.ones(len(TABLES) * _REQUEST, dtype=torch.int32)
    request = torch.rand(_REQUEST, 13), KeyedJaggedTensor(TABLES, lengths.long(), lengths=lengths)
    waits, wholes, done = [], [], threading.Event()

    @torch.no_grad()
    def predict() -> None:
        while not done.wait(0.0005):
            called = time.perf_counter()
            with replica.paused():
                waits.append(time.perf_counter() - called)
                model(*request)
            wholes.append(time.perf_counter() - called)

    predicting = threading.Thread(target=predict)
    predicting.start()
    time.sleep(0.3)
    waits.clear()
    wholes.clear()
    served = _promote(client, replica, name)
    time.sleep(0.05)
    done.set()
    predicting.join()
    return served, max(waits) * 1000, max(wholes) * 1000


def between_snapshots(repeats: int) -> Iterator[Figure]:
    torch.set_num_threads(1)
    got: dict[str, list[float]] = defaultdict(list)
    with stores.ours() as store, stores.scratch() as folder:
        client, checkpoint = store.client, folder / "new.pt"
        changes, differing = _two_snapshots(client, checkpoint)
        model = _load(checkpoint)
        dense = {key: value.clone() for key, value in model.named_parameters()}
        client.promote("old")
        with serving_hooks.follow(model, store.server.address, label="production") as replica:
            replica.wait_until_ready()
            for _ in range(repeats):
                started = time.perf_counter()
                fresh = _load(checkpoint)
                got["load"].append((time.perf_counter() - started) * 1000)
                for name in ("new", "old"):
                    got[f"to {name}"].append(_promote(client, replica, name))
                for name in ("new", "old"):
                    before = replica.stats()
                    served, wait, slowest = _switch(client, replica, model, name)
                    after = replica.stats()
                    got[name].append(after.rows_applied - before.rows_applied)
                    got["busy"].append(served)
                    got["wait"].append(wait)
                    got["slowest"].append(slowest)
                    _check(model, fresh, equal=name == "new")
                got["scatter"].append(_scatter(fresh, changes, dense))
    loading = "loading and quantizing", got["load"]
    for way, name in (("forwards", "new"), ("back", "old")):
        yield Figure(
            f"A switch {way}", "rows", got[name], "those that differ", [differing], at_most=1.2
        )
        yield Figure(f"Promote to served, {way}", "ms", got[f"to {name}"], *loading, at_most=0.1)
    yield Figure("The same either way, while predictions fill a core", "ms", got["busy"], *loading)
    what, scatter = "Longest wait of a prediction in a switch", "a plain scatter"
    yield Figure(what, "ms", got["wait"], scatter, got["scatter"], at_most=2)
    yield Figure(
        "Slowest whole prediction in a switch", "ms", got["slowest"], scatter, got["scatter"]
    )


def _check(model: torch.nn.Module, fresh: torch.nn.Module, equal: bool) -> None:
    ours, theirs = model.state_dict(), fresh.state_dict()
    width = DIM + SCALE_BIAS_BYTES  # and then padding
    same = all(torch.equal(ours[key][..., :width], theirs[key][..., :width]) for key in theirs)
    assert same == equal, "the replica does not hold the snapshot"
