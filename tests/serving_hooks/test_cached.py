"""Lookups by raw id through the bounded cache, against TorchRec's own quantized modules."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType

import serving_hooks
from ps_client import Client, TableSchema, errors
from ps_core.schema import NO_RAW_ID
from serving_hooks import CachedEmbeddingBag, CachedEmbeddingBagCollection
from tests.support import inference
from tests.support.calls import record_calls
from tests.support.followers import follow
from tests.support.inspecting import ODD_IDS
from tests.support.servers import wait_until

pytestmark = pytest.mark.torchrec

DIM = 8


def put(writer, ids, values, step, **options):
    """Rows that are one small whole number throughout, which int8 keeps exactly."""
    rows = np.repeat(np.array(values, np.float32)[:, None], DIM, axis=1)
    writer.put("words", ids, rows, step, **options)
    writer.flush()


def look_up(bag, ids):
    rows = bag(torch.tensor(ids))
    assert (rows == rows[:, :1]).all()
    return rows[:, 0].tolist()


def words(capacity=100, timeout=30, **options):
    return CachedEmbeddingBag(DIM, capacity, table="words", mode=None, timeout=timeout, **options)


@pytest.fixture
def writer(client):
    client.create_table("words", DIM)
    with client.writer() as writer:
        yield writer


@pytest.mark.parametrize("weighted", [False, True])
def test_pooling_raw_ids_equals_a_quantized_collection_bit_for_bit(client, weighted):
    tables = [
        EmbeddingBagConfig(50, 16, "sums", feature_names=["a", "b"]),
        EmbeddingBagConfig(50, 12, "means", feature_names=["c", "a"], pooling=PoolingType.MEAN),
    ][: 1 if weighted else 2]
    source = nn.ModuleDict({"sparse": EmbeddingBagCollection(tables, weighted)})
    raw = torch.randint(-(2**63), 2**63 - 1, (50,))
    with client.writer() as writer:
        for key, weight in source.state_dict().items():
            client.create_table(key.removesuffix(".weight"), weight.shape[1])
            writer.put(key.removesuffix(".weight"), raw, weight, 1)
    cached = CachedEmbeddingBagCollection(tables, capacity=10, is_weighted=weighted, timeout=30)
    reference = inference.quantized(source)["sparse"]

    with follow(nn.ModuleDict({"sparse": cached}), client) as replica:
        replica.wait_for_step(1)
        for size in (1, 2, 30, 2):
            lengths = torch.randint(4, (3 * size,))
            ids, weights = torch.randint(50, (lengths.sum(),)), torch.rand(lengths.sum())
            got = cached(KeyedJaggedTensor(["a", "b", "c"], raw[ids], weights, lengths))
            expected = reference(KeyedJaggedTensor(["a", "b", "c"], ids, weights, lengths))
            assert got.keys() == expected.keys()
            assert torch.equal(got.values(), expected.values())
        assert 0 < replica.stats().cache_rows <= 10 * len(tables)


def test_a_dlrm_with_cached_tables_follows_dense_parameters_too(client):
    state = inference.dlrm().state_dict()
    model = inference.dlrm(
        collection=CachedEmbeddingBagCollection(inference.configs(), 100, timeout=30)
    )
    with client.writer() as writer:
        inference.publish(writer, state, 1)
        with follow(model, client) as replica:
            for step in (2, 3):
                inference.change_rows(writer, state, step, count=200, deletes=2)
                replica.wait_for_step(step)
                expected = inference.outputs(inference.freshly_quantized(state))
                assert torch.equal(inference.outputs(model), expected)


def test_a_collection_fetches_its_misses_in_one_call_and_outlasts_a_dropped_table(
    client, monkeypatch
):
    names = ["a", "b", "c"]
    cached = CachedEmbeddingBagCollection(
        [EmbeddingBagConfig(9, 4, n) for n in names], 9, timeout=30, strict=False
    )
    with client.writer() as writer:
        for value, name in enumerate(names, 1):
            client.create_table(f"embedding_bags.{name}", 4)
            rows = np.full((3, 4), value, np.float32)
            rows[2, 0] = -1e9
            writer.put(f"embedding_bags.{name}", range(3), rows, 1)

    def predict(row):
        ids, lengths = torch.full((3,), row), torch.ones(3, dtype=torch.int64)
        return cached(KeyedJaggedTensor(names, ids, lengths=lengths)).values()[0, ::4].tolist()

    with follow(cached, client) as replica:
        replica.wait_for_step(1)
        calls = record_calls(monkeypatch)
        assert predict(0) == predict(0) == [1, 2, 3] and calls == ["LookupStream"]
        assert predict(2) == [0, 0, 0] and replica.stats().rows_overflowed == 3
        with replica.paused():
            client.drop_table("embedding_bags.a")
            assert predict(1) == [0, 2, 3] and replica.stats().cache_unanswered == 1


def test_changes_creations_and_deletes_reach_the_cache_without_a_fetch(client, writer):
    bag = words()
    put(writer, ODD_IDS[1:], [1, 2, 3, 4, 5, 6], 1)
    with follow(bag, client) as replica:
        replica.wait_for_step(1)
        assert replica.stats().rows_applied == 0, "it took a full copy, only to discard it"
        assert look_up(bag, ODD_IDS) == [0, 1, 2, 3, 4, 5, 6]
        writer.delete("words", [5], 2)
        put(writer, [ODD_IDS[0], ODD_IDS[-1], 77], [7, 8, 9], 2)
        replica.wait_for_step(2)
        assert look_up(bag, ODD_IDS) == [7, 1, 2, 0, 4, 5, 8]
        stats = replica.stats()
    assert (stats.cache_misses, stats.cache_hits, stats.cache_rows) == (7, 7, 7)


def test_an_id_outside_a_bounded_table_is_zeros(client):
    client.create_table("words", DIM, num_rows=3)
    bag = words()
    with client.writer() as writer, follow(bag, client) as replica:
        put(writer, [2], [4], 1)
        replica.wait_for_step(1)
        assert look_up(bag, [-1, 2, 3]) + look_up(bag, [99]) == [0, 4, 0, 0]


def test_ids_that_a_table_gains_by_growing_are_found(client):
    client.create_table("words", DIM, num_rows=4)
    bag = words()
    with follow(bag, client) as replica, client.writer() as writer:
        put(writer, [3], [1], 1)
        replica.wait_for_step(1)
        assert look_up(bag, [3, 6]) == [1, 0]
        writer.declare(TableSchema("words", DIM, num_rows=8))
        put(writer, [6], [2], 2)
        replica.wait_for_step(2)
        assert look_up(bag, [3, 6, 8]) == [1, 2, 0]


def test_a_managed_collision_table_is_read_by_raw_id_and_forgets_evicted_ids(client):
    client.create_table("words", DIM, num_rows=4, raw_ids=True)
    bag = words()
    with client.writer() as writer, follow(bag, client) as replica:
        put(writer, [0, 1, 2], [1, 2, 3], 1, raw_ids=[700, -800, 900])
        replica.wait_for_step(1)
        assert look_up(bag, [700, -800, 900, 1000, 0]) == [1, 2, 3, 0, 0]
        put(writer, [0, 1, 2, 3], [4, 5, 6, 7], 2, raw_ids=[1000, -800, NO_RAW_ID, 900])
        replica.wait_for_step(2)
        assert look_up(bag, [700, -800, 900, 1000, NO_RAW_ID]) == [0, 5, 7, 4, 0]


def test_many_threads_churn_a_small_cache_during_updates_and_end_fresh(client, writer):
    bag, ids = words(capacity=40), np.arange(100) << 33
    put(writer, ids, [1] * 100, 1)

    def churn(seed):
        rng = np.random.default_rng(seed)
        while replica.step < 40 and not replica.error:
            assert min(look_up(bag, rng.choice(ids, 10))) >= 1

    with follow(bag, client) as replica, ThreadPoolExecutor(3) as threads:
        replica.wait_for_step(1)
        churning = threads.map(churn, range(3))
        for step in range(2, 41):
            put(writer, ids, [step] * 100, step)
        list(churning)
        assert look_up(bag, ids) == [40] * 100


def test_it_serves_what_it_has_through_an_outage_and_an_empty_replacement(server):
    lenient, strict = words(timeout=0.5, strict=False), words(timeout=0.5)
    with Client(server.address) as client, client.writer() as writer:
        client.create_table("words", DIM)
        put(writer, [1, 2], [1, 2], 1)
    with serving_hooks.follow(nn.ModuleList([lenient, strict]), server.address) as replica:
        replica.wait_for_step(1)
        wait_until(lambda: look_up(lenient, [1]) == [1])
        server.kill()
        assert look_up(lenient, [1, 2]) == [1, 0]
        with pytest.raises(errors.UnavailableError):
            look_up(strict, [2])
        assert replica.stats().cache_unanswered >= 2

        server.wipe()
        server.start()
        with Client(server.address) as client, client.writer() as writer:
            client.create_table("words", DIM)
            put(writer, [3], [3], 2)
        replica.wait_for_step(2, timeout=60)
        wait_until(lambda: look_up(lenient, [1, 3]) == [1, 3])


def test_a_frozen_shard_does_not_stop_misses_on_the_others(shared_fleet, model_name):
    bag, ids, address = words(timeout=0.5, strict=False), np.arange(40), shared_fleet[0].address
    with Client(address, model_name) as client, client.writer() as writer:
        client.create_table("words", DIM)
        put(writer, ids, [1] * 40, 1)
        alive = client.placement().shard_of(ids) != 0
    with serving_hooks.follow(bag, address, model_name=model_name) as replica:
        replica.wait_for_step(1)
        shared_fleet[0].pause()
        try:
            wait_until(lambda: look_up(bag, ids) == alive.tolist())
        finally:
            shared_fleet[0].resume()
        wait_until(lambda: look_up(bag, ids) == [1] * 40)


def test_a_copy_of_a_model_has_an_empty_cache_of_its_own(client, writer):
    bag = words(strict=False)
    put(writer, [1], [1], 1)
    with follow(bag, client) as replica:
        replica.wait_for_step(1)
        assert (look_up(bag, [1]), look_up(copy.deepcopy(bag), [1])) == ([1], [0])


def test_a_wrong_width_is_refused_at_the_start(client, writer):
    with pytest.raises(errors.ConflictError, match="4 wide in the model and 8 on the server"):
        follow(CachedEmbeddingBag(4, 10, table="words"), client)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([[1.0, 2.0], [0]], "int64"),
        ([[1, 2]], "vector of offsets"),
        ([[1, 2], [0, 3]], "not pass 2"),
        ([[1, 2], [0], [1.0]], "shape of ids"),
    ],
)
def test_bad_bags_are_refused(arguments, message):
    with pytest.raises(errors.InvalidInputError, match=message):
        CachedEmbeddingBag(DIM, 10)(*map(torch.tensor, arguments))


def test_a_table_without_feature_names_takes_its_own_name_as_in_torchrec():
    def tables():
        return [EmbeddingBagConfig(5, 4, "a"), EmbeddingBagConfig(5, 8, "b", feature_names=["c"])]

    features = KeyedJaggedTensor(["a", "c"], torch.tensor([1, 2]), lengths=torch.tensor([1, 1]))
    got = CachedEmbeddingBagCollection(tables(), 10, strict=False)(features)
    expected = EmbeddingBagCollection(tables())(features)
    assert (got.keys(), got.values().shape) == (expected.keys(), expected.values().shape)


def test_a_cache_that_follows_nothing_raises():
    with pytest.raises(errors.NotReadyError, match=r"call serving_hooks\.follow"):
        words()(torch.tensor([1]))


def test_a_lenient_cache_that_follows_nothing_gives_zeros_and_warns_once(caplog):
    bag = words(strict=False)
    assert look_up(bag, [1]) == look_up(bag, [2]) == [0]
    assert caplog.text.count("has no server to ask") == 1
