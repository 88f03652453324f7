"""What a lookup by label and a switch cost when a shard has many snapshots."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np

from benchmarks import stores
from benchmarks.report import Figure, in_turns
from benchmarks.workload import DIM, TABLES, in_calls, scattered
from ps_client import Client, TableSchema, events
from ps_core.arrays import Ids

_MODELS, _LABELS = 2, 50
"""One model may have at most 64 labels."""
_IDS = scattered(0, 16)
_LOOKUPS = 500

_ROWS, _CHANGED, _SNAPSHOTS = 1_000_000, 2000, 300


def _rows(ids: Ids, value: float) -> np.ndarray:
    return np.full((len(ids), DIM), value, np.float32)


def _release(client: Client, labels: int) -> list[tuple[Client, int]]:
    """Each label is named after a number, which all the rows of its snapshot hold."""
    with client.writer() as writer:
        for table in TABLES:
            writer.declare(TableSchema(table, DIM))
        for number in range(labels):
            for table in TABLES:
                writer.put(table, _IDS, _rows(_IDS, number), number)
            writer.flush()
            client.promote(client.create_snapshot(f"s{number}").name, f"l{number}")
    return [(client, number) for number in range(labels)]


def _lookup_ms(releases: Sequence[tuple[Client, int]]) -> float:
    """The mean, with the labels read in turn."""
    wanted, started = dict.fromkeys(TABLES, _IDS), time.perf_counter()
    for call in range(_LOOKUPS):
        client, number = releases[call % len(releases)]
        assert client.get_many(wanted, label=f"l{number}")[TABLES[-1]].rows[0, 0] == number
    return 1000 * (time.perf_counter() - started) / _LOOKUPS


def lookup_by_label(repeats: int) -> Iterator[Figure]:
    with stores.ours() as lone, stores.ours() as crowded, ExitStack() as clients:
        one, many = _release(lone.client, 1), []
        for model in range(_MODELS):
            client = clients.enter_context(Client(crowded.server.address, f"m{model}"))
            many += _release(client, _LABELS)
        turns = {"many": partial(_lookup_ms, many), "one": partial(_lookup_ms, one)}
        in_turns(1, **turns)  # which opens the snapshots
        got = in_turns(3 * repeats, **turns)
    what = f"26 tables of 16 ids by label, with {len(many)} open snapshots"
    yield Figure(what, "ms", got["many"], "with one", got["one"], at_most=1.2)


def _train(client: Client) -> None:
    """A table, and then snapshots that each differ from the last in the same hot rows."""
    ids = scattered(0, _ROWS)
    hot = ids[:: _ROWS // _CHANGED]
    with client.writer() as writer:
        writer.declare(TableSchema("t", DIM))
        for part in in_calls(ids):
            writer.put("t", part, _rows(part, 0), 0, wait=True)
        for step in range(_SNAPSHOTS + 1):
            writer.put("t", hot, _rows(hot, step), step)
            writer.flush()
            client.create_snapshot(f"s{step}")


def _follow(client: Client, step: int, cursor: str | None) -> tuple[int, str | None]:
    """Go to a step's snapshot. Returns how many rows came, and the cursor there."""
    rows = 0
    with client.subscribe(cursor=cursor, snapshot=f"s{step}") as subscription:
        for event in subscription:
            if isinstance(event, events.Changes):
                rows += len(event.batch)
            elif isinstance(event, events.Position) and not event.loading:
                break
        return rows, subscription.cursor


def _follow_ms(client: Client, cursor: str | None, expected: int) -> float:
    started = time.perf_counter()
    rows, _ = _follow(client, _SNAPSHOTS, cursor)
    assert rows == expected, f"{rows} rows came, and {expected} differ"
    return 1000 * (time.perf_counter() - started)


def long_switch(repeats: int) -> Iterator[Figure]:
    with stores.ours() as store:
        _train(client := store.client)
        store.settle()
        _, first = _follow(client, 0, None)
        _, previous = _follow(client, _SNAPSHOTS - 1, first)
        got = in_turns(
            3 * repeats,
            long=partial(_follow_ms, client, first, _CHANGED),
            short=partial(_follow_ms, client, previous, _CHANGED),
            copy=partial(_follow_ms, client, None, _ROWS),
        )
    what = f"A switch of {_CHANGED:,} rows over {_SNAPSHOTS} snapshots"
    yield Figure(what, "ms", got["long"], f"a full copy of {_ROWS:,}", got["copy"], at_most=0.1)
    yield Figure(what, "ms", got["long"], "over one snapshot", got["short"], at_most=2)
