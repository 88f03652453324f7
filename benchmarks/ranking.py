"""A ranking request: hot rows of 26 tables in one call, against one MGET and a bare gRPC call."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from benchmarks import stores
from benchmarks.bare_grpc import bare_calls
from benchmarks.lookup import p99_under_ingest
from benchmarks.report import Figure, in_turns
from benchmarks.workload import DIM, TABLES, Writes, scattered
from ps_client import Client
from ps_core.arrays import Array, Ids
from ps_core.quantize import Encoding, decode_rows, encode_rows

_ROWS = 8192
"""Of each table. Together they take 55 MB, which is more than the processor's caches hold."""
_CACHED_ROWS = 2048
"""So few that they stay in the read cache when ingest has pushed them out of the hot rows."""
_BAGS, _BAG = 32, 20
_TURN_SECONDS = 0.2


def _writes(rows: int = _ROWS) -> Writes:
    pieces = np.split(scattered(0, rows), rows // 2048)
    return Writes([(table, ids) for table in range(len(TABLES)) for ids in pieces])


def _requests(count: int, rows: int = _ROWS) -> Iterator[list[Ids]]:
    """Each has `count` ids for each table, drawn evenly."""
    rng, among = np.random.default_rng(), scattered(0, rows)
    while True:
        yield list(among[rng.integers(rows, size=(len(TABLES), count))])


def _mean_ms(read: Callable[[list[Ids]], object], count: int) -> float:
    seconds, calls, requests = 0.0, 0, _requests(count)
    while seconds < _TURN_SECONDS:
        ids, started = next(requests), time.perf_counter()
        read(ids)
        seconds, calls = seconds + time.perf_counter() - started, calls + 1
    return 1000 * seconds / calls


def _rows(client: Client, ids: list[Ids], encoding: Encoding = "exact") -> list[Array]:
    got = client.get_many(dict(zip(TABLES, ids, strict=True)), encoding=encoding)
    return [lookup.rows for lookup in got.values()]


def _sums(client: Client, ids: list[Ids]) -> list[Array]:
    offsets = np.arange(0, _BAGS * _BAG, _BAG)
    bags = {table: (some, offsets) for table, some in zip(TABLES, ids, strict=True)}
    return list(client.pool(bags).values())


def _their_rows(valkey: stores.Resp, ids: list[Ids]) -> Array:
    return valkey.read_many(dict(enumerate(ids)))


def _their_sums(valkey: stores.Resp, ids: list[Ids]) -> Array:
    return _their_rows(valkey, ids).reshape(-1, _BAG, DIM).sum(axis=1)


def _check(client: Client, valkey: stores.Resp) -> None:
    ids = next(_requests(_BAGS * _BAG))
    rows = _their_rows(valkey, ids)
    assert np.array_equal(np.concatenate(_rows(client, ids)), rows)
    fused = np.concatenate(_rows(client, ids, "int8"))
    assert np.array_equal(fused, encode_rows(rows, "int8"))
    assert np.allclose(decode_rows(fused, "int8", DIM), rows, atol=0.03)
    assert np.allclose(np.concatenate(_sums(client, ids)), _their_sums(valkey, ids), atol=1e-4)


def one_call(repeats: int) -> Iterator[Figure]:
    writes, few = _writes(), 16 * len(TABLES)
    with (
        stores.ours() as ours,
        stores.valkey() as valkey,
        bare_calls(8 * few, (4 * DIM + 8) * few) as bare,
    ):
        for store in (ours, valkey):
            store.write(writes)
        _check(client := ours.client, valkey)
        got = in_turns(
            3 * repeats,
            small=partial(_mean_ms, partial(_rows, client), 16),
            bare=lambda: 1000 * bare(300),
            their_small=partial(_mean_ms, partial(_their_rows, valkey), 16),
            exact=partial(_mean_ms, partial(_rows, client), 128),
            int8=partial(_mean_ms, partial(_rows, client, encoding="int8"), 128),
            their_rows=partial(_mean_ms, partial(_their_rows, valkey), 128),
            sums=partial(_mean_ms, partial(_sums, client), _BAGS * _BAG),
            their_sums=partial(_mean_ms, partial(_their_sums, valkey), _BAGS * _BAG),
        )
    small, mget = "26 tables of 16 ids", "Valkey MGET"
    yield Figure(small, "ms", got["small"], "a bare gRPC call", got["bare"], at_most=1.5)
    yield Figure(small, "ms", got["small"], mget, got["their_small"])
    for what, ours_ms, against, theirs_ms, target in [
        ("26 tables of 128 ids", got["exact"], mget, got["their_rows"], 3),
        ("The same in int8", got["int8"], mget, got["their_rows"], 4),
        ("26 tables of 32 bags of 20 ids", got["sums"], f"{mget} and NumPy", got["their_sums"], 10),
    ]:
        rates = ([1000 / ms for ms in samples] for samples in (ours_ms, theirs_ms))
        yield Figure(what, "calls/s", next(rates), against, next(rates), at_least=target)


def under_ingest(repeats: int) -> Iterator[Figure]:
    def seconds_of_calls(ours: stores.Ours) -> Array:
        times = np.empty(1500)
        for call, ids in zip(range(len(times)), _requests(128, _CACHED_ROWS), strict=False):
            started = time.perf_counter()
            rows = _rows(ours.client, ids)
            times[call] = time.perf_counter() - started
            assert rows[-1][:, 0].all()
        return times

    yield p99_under_ingest(repeats, "26 tables of 128 ids", _writes(_CACHED_ROWS), seconds_of_calls)
