"""`get_many` and `pool`, against rows that the test keeps for itself."""

import grpc
import numpy as np
import pytest

from ps_client import Client, StateField, TableSchema
from ps_client.errors import InvalidInputError, NotFoundError, UnavailableError
from ps_client.lookup import query
from ps_core import limits
from ps_core.arrays import BFLOAT16
from ps_core.quantize import decode_rows, encode_rows
from ps_core.v1 import service_pb2 as rpc
from tests.support.calls import record_calls
from tests.support.raw import raw_stub

ENCODINGS = ["exact", "float16", "int8", "int4"]
ROWS = 300
SCHEMAS = [
    TableSchema("ebc.user", 64),
    TableSchema("ebc.item", 64, state=(StateField("momentum"),)),
    TableSchema("odd", 5),
    TableSchema("half", 7, "float16"),
    TableSchema("brain", 33, BFLOAT16),
    TableSchema("dense", 3, kind="parameter"),
    TableSchema("slots", 2, raw_ids=True),
]


def fill(client, seed=0, schemas=SCHEMAS):
    """Gives each table's rows by id. Ids from ROWS on, and every seventh, have none."""
    rng, ids, model = np.random.default_rng(seed), np.arange(ROWS), {}
    with client.writer() as writer:
        for schema in schemas:
            writer.declare(schema)
            rows = rng.standard_normal((ROWS + 20, schema.dim)).astype(schema.dtype)
            raw_ids = ids + 1000 if schema.raw_ids else None
            writer.put(schema.name, ids, rows[:ROWS], step=seed + 1, raw_ids=raw_ids)
            writer.flush()
            writer.delete(schema.name, ids[::7], step=seed + 1)
            rows[::7], rows[ROWS:] = 0, 0
            model[schema.name] = rows
    return model


def exists(ids):
    return (ids < ROWS) & (ids % 7 != 0)


def some_ids(rng, model):
    return {name: rng.integers(ROWS + 20, size=rng.choice([0, 1, 9, 200])) for name in model}


def check_rows(client, model, encoding, rng, step=1, **source):
    wanted = some_ids(rng, model)
    got = client.get_many(wanted, encoding=encoding, **source)
    assert list(got) == list(wanted)
    for name, ids in wanted.items():
        lookup, used = got[name], "exact" if name == "dense" else encoding
        expected = encode_rows(model[name][ids], used).copy()
        expected[~exists(ids)] = 0
        assert lookup.encoding == used and lookup.rows.dtype == expected.dtype
        assert lookup.rows.shape == expected.shape and lookup.rows.tobytes() == expected.tobytes()
        assert np.array_equal(lookup.decoded(), decode_rows(expected, used, model[name].shape[1]))
        assert np.array_equal(lookup.ids, ids) and np.array_equal(lookup.found, exists(ids))
        assert np.array_equal(lookup.steps, np.where(exists(ids), step, -1))
        assert lookup.table.name == name and lookup.rows.flags.carray
        if name == "slots":
            assert np.array_equal(lookup.raw_ids, np.where(exists(ids), ids + 1000, 2**63 - 1))


def check_bags(client, model, mode, rng, tolerance=1e-4, **options):
    wanted, bags = some_ids(rng, model), {}
    for name, ids in wanted.items():
        offsets = np.sort([0, *rng.integers(len(ids) + 1, size=rng.choice([0, 3, 300]))])
        weights = rng.random(len(ids)) if mode == "weights" and name != "odd" else None
        bags[name] = (ids, offsets, weights)
    got = client.pool(bags, mode="mean" if mode == "mean" else "sum", **options)
    for name, (ids, offsets, weights) in bags.items():
        terms = model[name][ids].astype(np.float64) * (1 if weights is None else weights[:, None])
        parts = np.split(terms, offsets[1:])
        expected = [part.sum(0) / (max(len(part), 1) if mode == "mean" else 1) for part in parts]
        assert got[name].dtype == np.float32
        scale = max(np.abs(expected).max(), 1)
        np.testing.assert_allclose(got[name], expected, rtol=0, atol=tolerance * scale)
        assert list(got.missing.get(name, [])) == list(ids[~exists(ids)])


@pytest.fixture
def calls(monkeypatch):
    return record_calls(monkeypatch)


def test_rows_and_sums_are_right_live_and_in_a_snapshot_whether_cached_or_not(any_client):
    rng, old = np.random.default_rng(0), fill(any_client)
    any_client.create_snapshot("old")
    new = fill(any_client, seed=1)
    for encoding in ENCODINGS * 2:
        check_rows(any_client, new, encoding, rng, step=2)
        check_rows(any_client, old, encoding, rng, snapshot="old")
    for mode in ["sum", "mean", "weights"]:
        check_bags(any_client, new, mode, rng)
        check_bags(any_client, old, mode, rng, snapshot="old")
    for encoding, tolerance in [("float16", 0.003), ("int8", 0.03), ("int4", 0.4)]:
        check_bags(any_client, new, "sum", rng, tolerance, encoding=encoding)


def test_a_large_read_is_split_anywhere_and_put_together_again(any_client, monkeypatch, calls):
    rng, model = np.random.default_rng(1), fill(any_client)
    monkeypatch.setattr(query, "CALL_BYTES", 9000)
    monkeypatch.setattr(limits, "LOOKUP_TABLES", 3)
    for encoding, mode in zip(ENCODINGS, ["sum", "mean", "weights", "sum"], strict=True):
        check_rows(any_client, model, encoding, rng)
        check_bags(any_client, model, mode, rng)
    assert calls.count("Lookup") + calls.count("LookupStream") > 60


def test_a_table_that_comes_back_much_wider_is_still_read(client):
    client.create_table("t", 1)
    ids = np.arange(3000)
    assert not client.get("t", ids).found.any()
    client.drop_table("t")
    client.create_table("t", 4096)
    assert client.get("t", ids).rows.shape == (3000, 4096)


def test_cold_rows_of_older_layouts_and_unfinished_slices_are_read_rightly(server):
    with Client(server.address) as client:
        ones = np.ones((2, 4), np.float32)
        with client.writer() as writer:
            writer.declare(TableSchema("t", 4))
            writer.put("t", [1, 2], ones, step=1)
        with client.writer() as writer:
            writer.put("t", [2, 3], 2 * ones[:, :2], step=2, column=2)
        for name in "abc":  # the rows leave memory with the second write-back
            got = client.get("t", [1, 2, 3, 4])
            assert got.rows.tolist() == [[1, 1, 1, 1], [1, 1, 2, 2], [0] * 4, [0] * 4]
            assert got.steps.tolist() == [1, 1, -1, -1]
            with client.writer() as writer:
                writer.declare(TableSchema(name, 1))
            client.create_snapshot(name)
        before = client.stats()[0]["counters"]["cache_misses"]
        assert before and client.get("t", [1, 4]).found.tolist() == [True, False]
        assert client.stats()[0]["counters"]["cache_misses"] == before
        with client.writer() as writer:  # that 4 was missing must not be remembered for too long
            writer.put("t", [1, 4], 3 * ones, step=3)
        for name in "def":
            with client.writer() as writer:
                writer.declare(TableSchema(name, 1))
            client.create_snapshot(name)
        assert client.get("t", [1, 4]).rows.tolist() == [[3] * 4] * 2


def test_a_row_that_overflows_is_reported_and_never_nan(any_client):
    def counted():  # for all models of the shared server
        return sum(shard["counters"].get("rows_overflowed", 0) for shard in any_client.stats())

    before = counted()
    rows = np.array([[1, 2], [-1e6, 1e9], [3, 4], [6e4, 6e4]], np.float32)
    any_client.create_table("a", 2)
    any_client.create_table("b", 2)
    with any_client.writer() as writer:
        writer.put("b", range(4), rows)
    for encoding, served in [("float16", [-65504, 65504]), ("int8", [0, 0]), ("int4", [0, 0])]:
        got = any_client.get_many({"a": [0, 1], "b": [2, 1, 0]}, encoding=encoding)
        assert got["a"].overflowed.tolist() == [] and got["b"].overflowed.tolist() == [1]
        assert got["b"].decoded()[1].tolist() == served
        pooled = any_client.pool({"b": ([3, 3, 0], [0, 2])}, encoding=encoding)
        assert pooled["b"].tolist() == [[12e4, 12e4], [1, 2]]
    assert counted() - before == 6


def test_every_float16_and_every_tie_between_two_is_converted_as_numpy_does(client):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    halves = np.sort(halves[np.isfinite(halves)]).reshape(-1, 1024)
    exact = halves.astype(np.float32)
    ties = (exact + np.roll(exact, 1, axis=1)) / 2
    singles = np.concatenate([exact, ties, np.nextafter(ties, 1e9), np.nextafter(ties, -1e9)])
    with client.writer() as writer:
        for name, rows in (("halves", halves), ("singles", singles)):
            writer.declare(TableSchema(name, 1024, rows.dtype))
            writer.put(name, range(len(rows)), rows)
    got = client.get_many({"singles": range(len(singles))}, encoding="float16")["singles"]
    assert got.rows.tobytes() == singles.astype(np.float16).tobytes()
    ids = np.arange(len(halves))
    assert np.array_equal(client.pool({"halves": (ids, ids)})["halves"], exact)


def test_a_read_by_label_is_one_call_a_shard_and_of_one_snapshot(shared_fleet, model_name, calls):
    with Client(shared_fleet[0].address, model_name) as client:
        rng, schemas = np.random.default_rng(2), SCHEMAS[:2]
        old = fill(client, 0, schemas)
        with pytest.raises(NotFoundError, match=r"no label 'production'.*promote"):
            client.get_many({"user": [1]}, label="production")
        client.promote(client.create_snapshot("old").name)
        new = fill(client, 1, schemas)
        client.create_snapshot("new")
        check_rows(client, old, "exact", rng, label="production")
        calls.clear()
        check_rows(client, old, "int8", rng, label="production")
        check_bags(client, new, "sum", rng, label="latest")
        assert calls == ["LookupStream"] * 6

        with raw_stub(shared_fleet[0].address) as stub:  # a promotion that was cut short
            stub.Promote(rpc.PromoteRequest(model=model_name, label="production", snapshot="new"))
        with raw_stub(shared_fleet[1].address) as stub:  # a snapshot that only one shard has
            stub.CreateSnapshot(rpc.CreateSnapshotRequest(model=model_name, name="part"))
        for label in ("production", "latest"):
            got = client.get("user", np.arange(ROWS), label=label)
            assert got.snapshot == "new" and np.array_equal(got.rows, new["ebc.user"][:ROWS])


def test_a_dead_shard_is_named_and_stops_only_reads_that_need_it(start_fleet):
    shards = start_fleet([1, 1])
    with Client(shards[1].address) as client:
        model = fill(client, schemas=SCHEMAS[:1])
    with Client(shards[1].address, timeout=0.5) as client:
        ids = np.arange(ROWS)
        alive = ids[client.placement().shard_of(ids) == 1]
        shards[0].kill()
        assert np.array_equal(client.get("user", alive).rows, model["ebc.user"][alive])
        with pytest.raises(UnavailableError, match=f"shard 0 at {shards[0].address}"):
            client.pool({"user": (ids, [0])})


def test_offsets_may_end_as_torchrecs_do_and_bad_bags_are_refused_by_table(client):
    model = fill(client, schemas=SCHEMAS[2:3])
    client.create_table("counts", 1, "int64", kind="buffer")
    got = client.pool({"odd": ([1, 2, 3], [0, 1, 3])}, include_last_offset=True)
    assert np.array_equal(got["odd"], [model["odd"][1], model["odd"][2] + model["odd"][3]])
    assert client.pool({"odd": ([], [])})["odd"].shape == (0, 5)
    assert client.pool({}) == client.get_many({}) == {}
    for bags, options, complaint in [
        (([1, 2], [1]), {}, "'odd': offsets must begin at 0"),
        (([1, 2], []), {}, "'odd': offsets must begin at 0"),
        (([1, 2], [0, 2, 1]), {}, "never fall"),
        (([1, 2], [0, 3]), {}, "not pass 2"),
        (([1, 2], [0, 1]), {"include_last_offset": True}, "end at 2"),
        (([], []), {"include_last_offset": True}, "end at 0"),
        (([1, 2], [0], [1.0]), {}, "weight of each of its 2 ids"),
        (([1, 2], [0], [1, 1]), {"mode": "mean"}, "without weights"),
        (([1, 2], [0]), {"mode": "max"}, "'sum' or"),
        (([1, 2], [0]), {"encoding": "int2"}, "unknown encoding 'int2'; use one of"),
        (([1, 2], [0]), {"snapshot": "a", "label": "b"}, "not both"),
        (np.array([1, 2]), {}, r"give \(ids, offsets\)"),
    ]:
        with pytest.raises(InvalidInputError, match=complaint):
            client.pool({"odd": bags}, **options)
    with pytest.raises(InvalidInputError, match="'counts' holds int64"):
        client.pool({"counts": ([1], [0])})
    with pytest.raises(NotFoundError, match="did you mean 'odd'"):
        client.get_many({"od": [1]})


def test_the_server_takes_the_mean_and_refuses_requests_that_do_not_add_up(client, shared_server):
    model = fill(client, schemas=SCHEMAS[2:3])
    client.create_table("wide", limits.DIM)
    good = {
        "model": client.model,
        "tables": ["odd", "odd"],
        "counts": [2, 1],
        "ids": np.int64([1, 7, 2]).tobytes(),
        "pooling": "POOLING_MEAN",
        "bags": [1, 2],
        "lengths": np.uint32([2, 0, 1]).tobytes(),
    }
    with raw_stub(shared_server.address) as stub:
        answer = stub.Lookup(rpc.LookupRequest(**good))
        rows = model["odd"]
        expected = [*rows[1] / 2, 0, *[0] * 5, *rows[2]]  # with padding after the first matrix
        assert np.frombuffer(answer.values, np.float32).tolist() == expected
        assert np.frombuffer(answer.missing, np.uint32).tolist() == [1]
        for change in [
            {"counts": [3]},
            {"counts": [2, 2]},
            {"bags": [3, 0]},
            {"bags": [1, 3]},
            {"lengths": np.uint32([2, 2**32 - 1, 2]).tobytes()},
            {"lengths": bytes(5)},
            {"weights": bytes(12)},
            {"weights": bytes(8), "pooling": "POOLING_SUM"},
            {"pooling": 0},
            {"pooling": 9},
            {"encoding": 9},
            {"with_steps": True},
            {"snapshot": "a", "label": "b"},
            {"tables": ["odd"] * 1025},
            {"tables": ["wide"], "counts": [0], "ids": b"", "bags": [129], "lengths": bytes(516)},
            {"tables": ["wide", "odd"], "counts": [129, 0], "ids": bytes(8 * 129)},
        ]:
            with pytest.raises(grpc.RpcError) as refusal:
                stub.Lookup(rpc.LookupRequest(**good | change))
            assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT, change
