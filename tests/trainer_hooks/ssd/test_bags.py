import copy
import threading

import numpy as np
import pytest
import torch

from ps_core.errors import InvalidInputError, NotReadyError
from tests.support.ssd import (
    EDGE_IDS,
    OPTIMIZERS,
    VOCABULARY,
    contents,
    draw,
    ids_at,
    in_memory,
    loss_of,
    touch,
    train,
)
from trainer_hooks import SSDTable
from trainer_hooks.ssd.keyspace import Keyspace

ONE = SSDTable("user", 4, 8)


def assert_same_rows(bags, tbe, seen):
    states = tbe.split_optimizer_states()
    for number, table in enumerate(bags.tables):
        got = bags.get(table.name, VOCABULARY)
        assert np.flatnonzero(got.found).tolist() == sorted(seen[number])
        assert bags.count(table.name) == len(seen[number]) > table.cache_rows
        expected = tbe.split_embedding_weights()[number].numpy()
        assert got.rows[got.found].tobytes() == expected[got.found].tobytes()
        if states:
            assert got.state["sum"].tobytes() == states[number][0].numpy().tobytes()


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("pooling", ["sum", "mean", "weighted", "none"])
@pytest.mark.parametrize("forwards", [1, 2])
def test_training_equals_an_in_memory_tbe_bit_for_bit(open_bags, optimizer, pooling, forwards):
    tables = [SSDTable("a", 8, 28 * forwards), SSDTable("b", 8 if pooling == "none" else 12, 36)]
    options = {
        "optimizer": optimizer,
        "pooling_mode": "sum" if pooling == "weighted" else pooling,
        "feature_table_map": [0, 0, 1],
        "learning_rate": 0.1,
    }
    bags, tbe = open_bags(*tables, **options), in_memory(tables, **options)
    seen = [set(), set()]
    for step in range(25):
        batches = [draw((step, i), 3) for i in range(forwards)]
        results = []
        for module, to_ids in ((bags, ids_at), (tbe, lambda positions: positions)):
            weights = [
                torch.linspace(0.5, 2, len(p), requires_grad=True)
                if pooling == "weighted"
                else None
                for p, _ in batches
            ]
            outputs = [module(to_ids(p), o, w) for (p, o), w in zip(batches, weights, strict=True)]
            if module is bags and step % 3:
                positions, offsets = draw((step + step % 3, 0), 3)
                bags.prefetch(ids_at(positions), offsets)
            sum(map(loss_of, outputs)).backward()
            results.append(outputs + [w.grad for w in weights if w is not None])
        assert all(map(torch.equal, *results))
        for positions, offsets in batches:
            seen[0].update(positions[: offsets[12]].tolist())
            seen[1].update(positions[offsets[12] :].tolist())
    assert bags.step == 25
    assert_same_rows(bags, tbe, seen)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_float16_equals_an_in_memory_tbe_without_stochastic_rounding(open_bags, optimizer):
    tables = [SSDTable("a", 8, 20)]
    options = {"optimizer": optimizer, "stochastic_rounding": False, "learning_rate": 0.1}
    bags = open_bags(*tables, weights_precision=torch.float16, **options)
    tbe, seen = in_memory(tables, float16=True, **options), set()
    train(bags, range(20))
    for seed in range(20):
        loss_of(tbe(*draw(seed, 1))).backward()
        seen.update(draw(seed, 1)[0].tolist())
    assert_same_rows(bags, tbe, [seen])


def test_variable_batches_equal_an_in_memory_tbe(open_bags):
    tables = [SSDTable("a", 4, 12), SSDTable("b", 8, 24)]
    bags, tbe, seen = open_bags(*tables), in_memory(tables), [set(), set()]
    sizes = {"batch_size_per_feature_per_rank": [[1, 2], [4, 5]]}
    for seed in range(20):
        positions, offsets = draw(seed, 2)
        ours, theirs = bags(ids_at(positions), offsets, **sizes), tbe(positions, offsets, **sizes)
        assert torch.equal(ours, theirs)
        (loss_of(ours) + loss_of(theirs)).backward()
        seen[0].update(positions[: offsets[3]].tolist())
        seen[1].update(positions[offsets[3] :].tolist())
    assert_same_rows(bags, tbe, seen)


def test_extreme_ids_have_rows_of_their_own(open_bags):
    bags = open_bags(ONE)
    touch(bags, EDGE_IDS)
    touch(bags, list(range(100, 108)))
    rows = contents(bags)["user"]
    assert list(rows) == sorted([*EDGE_IDS, *range(100, 108)])
    assert len(set(rows.values())) == len(rows)


def test_a_new_row_depends_only_on_seed_table_and_id(open_bags):
    first = touch(open_bags(ONE), [7, -3])
    other = open_bags(SSDTable("user", 4, 100), name="other")
    touch(other, [1, 2])
    assert torch.equal(touch(other, [9, -3, 7])[[2, 1]], first)
    assert not torch.equal(touch(open_bags(ONE, name="seeded", seed=1), [7, -3]), first)
    assert not torch.equal(touch(open_bags(SSDTable("item", 4, 8), name="item"), [7, -3]), first)


def test_new_rows_are_uniform_in_their_range():
    rows = SSDTable("user", 16, 8, init_range=(-1, 3)).initial_rows(np.arange(10_000))
    counts, _ = np.histogram(rows, 4, (-1, 3))
    assert counts.sum() == rows.size
    assert np.allclose(counts / rows.size, 0.25, atol=0.01)
    assert np.abs(np.corrcoef(rows.T) - np.eye(16)).max() < 0.05


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_lookups_without_grad_create_nothing(open_bags, mode):
    bags = open_bags(ONE)
    touch(bags, [1, 2])
    before = contents(bags)
    with mode():
        for start in (10, 20):
            ids = torch.arange(start, start + 8)
            assert np.array_equal(bags(ids, torch.arange(9)), ONE.initial_rows(ids.numpy()))
        trained = bags(torch.tensor([2]), torch.arange(2))
    assert trained.numpy().tobytes() == before["user"][2][0]
    assert contents(bags) == before
    touch(bags, [3])
    assert bags.step == 2


def test_a_batch_that_cannot_fit_names_the_size_needed_and_changes_nothing(open_bags):
    bags = open_bags(SSDTable("roomy", 4, 100), ONE)
    with pytest.raises(InvalidInputError, match=r"'user' is too small.* from 8 to at least 11"):
        bags(torch.arange(22), torch.arange(23))
    assert contents(bags) == {"roomy": {}, "user": {}}


def test_rows_stay_in_their_slots_until_the_update_or_until_the_output_is_dropped(open_bags):
    bags = open_bags(ONE)
    waiting = bags(torch.arange(6), torch.arange(7))
    with pytest.raises(InvalidInputError, match=r"backward pass hold 5 more.*at least 9"):
        touch(bags, [5, 10, 11, 12])
    del waiting
    touch(bags, [5, 10, 11, 12])
    assert bags.count("user") == 9


def test_a_second_backward_pass_never_updates_another_ids_row(open_bags):
    bags = open_bags(ONE, learning_rate=1.0)
    loss = bags(torch.tensor([1]), torch.arange(2)).sum()
    loss.backward(retain_graph=True)
    loss.backward(retain_graph=True)
    assert np.allclose(bags.get("user", [1]).rows, ONE.initial_rows(np.array([1])) - 2)
    touch(bags, list(range(10, 18)))
    with pytest.raises(InvalidInputError, match="second backward pass"):
        loss.backward()


def test_prefetch_reads_on_another_thread_and_creates_nothing(open_bags, monkeypatch):
    bags = open_bags(ONE)
    readers, get = [], Keyspace.get
    monkeypatch.setattr(
        Keyspace, "get", lambda *a: readers.append(threading.get_ident()) or get(*a)
    )
    bags.prefetch(torch.tensor([1, 2]), torch.arange(3))
    assert bags.count("user") == 0
    touch(bags, [1, 2])
    assert len(readers) == 1
    assert threading.get_ident() not in readers


def test_a_prefetched_row_that_is_trained_and_evicted_meanwhile_is_read_again(open_bags):
    bags = open_bags(ONE)
    bags.prefetch(torch.tensor([1, 2]), torch.arange(3))
    touch(bags, [1])
    touch(bags, list(range(10, 18)))
    trained = bags.get("user", [1]).rows
    assert np.array_equal(touch(bags, [1, 2])[:1], trained)


def test_ids_that_keep_coming_stay_in_the_cache(open_bags):
    bags = open_bags(SSDTable("user", 4, 32))
    for step in range(50):
        touch(bags, [-1, -2, -3, -4, *range(8 * step, 8 * step + 8)])
    assert bags._cache.misses[0] == 4 + 8 * 50


def test_no_tensor_shows_the_cache_or_lets_rows_be_written(open_bags):
    model = torch.nn.Sequential(bags := open_bags(ONE))
    assert [*model.parameters(), *model.buffers(), *bags.children(), *model.state_dict()] == []
    with pytest.raises(RuntimeError, match="Unexpected key"):
        model.load_state_dict({"0.weight": torch.zeros(8, 4)})


@pytest.mark.parametrize("training", [True, False])
def test_tables_that_a_state_dict_left_empty_are_refused_until_they_are_reset(open_bags, training):
    (bags := open_bags(ONE)).load_state_dict({})
    for _ in range(2):
        with torch.set_grad_enabled(training), pytest.raises(NotReadyError, match="load_tables"):
            bags(torch.tensor([1]), torch.tensor([0, 1]))
    bags.reset()
    touch(bags, [1])
    assert bags.count(ONE.name) == 1


def test_an_empty_batch_trains_nothing(open_bags):
    bags = open_bags(ONE)
    output = bags(torch.tensor([], dtype=torch.int32), torch.zeros(3, dtype=torch.int32))
    output.sum().backward()
    assert torch.equal(output, torch.zeros(2, 4))
    assert bags.count("user") == 0


@pytest.mark.parametrize(
    ("indices", "offsets", "message"),
    [
        ([1.0, 2.0], [0, 1, 2], "must be integers"),
        ([1, 2], [0, 2], "do not fit 2 features"),
        ([1, 2], [0, 1, 3], "end at the number of indices"),
        ([1, 2], [0, 3, 2], "never fall"),
    ],
)
def test_a_bad_batch_is_refused(open_bags, indices, offsets, message):
    bags = open_bags(ONE, feature_table_map=[0, 0])
    with pytest.raises(InvalidInputError, match=message):
        bags(torch.tensor(indices), torch.tensor(offsets))


@pytest.mark.parametrize(
    ("tables", "options", "message"),
    [
        ([("user", 4, 8)], {}, "list of SSDTables"),
        ([ONE], {"seed": 0.5}, "seed"),
        ([ONE], {"expire_every": None}, "expire_every"),
        ([ONE, ONE], {}, "a name of its own"),
        ([SSDTable("odd", 6, 8)], {}, "multiple of 4"),
        ([ONE], {"optimizer": "adam"}, "optimizer must be one of"),
        ([ONE], {"feature_table_map": [1]}, "feature_table_map"),
        ([ONE], {"address": "127.0.0.1:1", "ps_server_port": 2}, "given as both"),
        ([ONE], {"shard": (0, 2), "enable_raw_embedding_streaming": True}, "give the group"),
    ],
)
def test_bad_arguments_are_refused_before_the_directory_is_made(
    open_bags, tmp_path, tables, options, message
):
    with pytest.raises(InvalidInputError, match=message):
        open_bags(*tables, **options)
    assert not list(tmp_path.iterdir())


def test_copying_is_refused_with_the_way_to_save(open_bags):
    with pytest.raises(InvalidInputError, match="save_tables"):
        copy.deepcopy(open_bags(ONE))


def test_an_id_of_another_shard_is_refused(open_bags):
    with pytest.raises(InvalidInputError, match="id 4 of table 'user' belongs to another"):
        touch(open_bags(ONE, shard=(1, 2)), [3, 4])
