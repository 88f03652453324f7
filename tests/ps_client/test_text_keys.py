"""Text keys through the client: what they name, and that the rest of a model does not see them."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ps_client import Client, TableSchema, errors, events
from ps_client.snapshots.history import history_of
from ps_core import key_tables
from tests.support.inspecting import ADAGRAD, ODD_IDS, fill
from tests.support.servers import wait_until

KEYS = ["BANANAS", "bananas", "é" * 27, "x" * 55, "a\0", "<b>\n", "長" * 1365]


def test_keys_name_the_rows_of_any_ids(any_client):
    batch = fill(any_client, "ebc.item", ODD_IDS)
    any_client.set_keys("ebc.item", ODD_IDS, KEYS)
    got = any_client.get("item", keys=KEYS[::-1])
    assert (got.ids.tolist(), got.rows.tolist()) == (ODD_IDS[::-1], batch.rows[::-1].tolist())
    assert any_client.get_keys("item", [3, *ODD_IDS]) == [None, *KEYS]


def test_an_unknown_key_is_a_missing_row(client):
    batch = fill(client, "t", [1], state=ADAGRAD)
    client.set_keys("t", [1, 2], ["a", "no row"])
    got = client.get("t", keys=["b", "a", "no row"], state=True)
    assert (got.found.tolist(), got.steps[0]) == ([False, True, False], -1)
    assert got.rows.tolist() == [[0] * 4, batch.rows[0].tolist(), [0] * 4]
    assert got.state["momentum"].tolist() == [0, batch.state["momentum"][0], 0]


def test_get_many_takes_keys_for_some_tables_and_ids_for_others(client):
    fill(client, "user", [1], dim=8), fill(client, "item", [5], dim=8, seed=1)
    client.set_keys("item", [5], ["tea"])
    got = client.get_many({"user": [1]}, keys={"item": ["?", "tea"]}, encoding="int8")
    by_id = client.get_many({"user": [1], "item": [99, 5]}, encoding="int8")
    assert {n: got[n].decoded().tolist() for n in got} == {
        n: by_id[n].decoded().tolist() for n in by_id
    }


def test_keys_follow_a_dictionary_under_any_replacements(any_client):
    any_client.create_table("t", 2)
    draw, words, expected = random.Random(0), [c * n for c in "abc" for n in (1, 54, 120)], {}
    for _ in range(12):
        pairs = dict(zip(draw.sample(range(6), 3), draw.sample([*words, None], 3), strict=True))
        any_client.set_keys("t", list(pairs), pairs.values(), replace=True)
        expected = {i: key for i, key in expected.items() if key not in pairs.values()} | pairs
        assert any_client.get_keys("t", range(6)) == [expected.get(i) for i in range(6)]
        ids = {key: i for i, key in expected.items()}
        assert any_client.get("t", keys=words).ids.tolist() == [ids.get(w, -1) for w in words]


@pytest.mark.parametrize(
    ("ids", "keys", "said"),
    [
        ([2, 1], ["c", "b"], "id 1 .* has the key 'a', and not 'b'"),
        ([2, 3], ["c", "a"], "has the key 'a', and id 3 would get it too"),
        ([1], [None], "has the key 'a'"),
        ([2, 2], ["b", "c"], "'b' and 'c' would share the row"),
        ([2, 3], ["c", "c"], "'c' would name two rows"),
        ([2], [""], "1 to 4,096 bytes"),
        ([2], [7], "must be a string"),
        ([2], "b", "one key for each"),
        ([9], ["b"], "outside table"),
    ],
)
def test_pairs_that_cannot_hold_are_refused_whole(client, ids, keys, said):
    client.create_table("t", 2, num_rows=4)
    client.set_keys("t", [1], ["a"])
    with pytest.raises(ValueError, match=said):
        client.set_keys("t", ids, keys)
    assert client.get_keys("t", range(4)) == [None, "a", None, None]


def test_keys_with_one_hash_are_told_apart(client, monkeypatch):
    monkeypatch.setattr(key_tables, "hashes", lambda keys: np.full(len(keys), 7))
    fill(client, "t", [1, 2])
    client.set_keys("t", [1], ["a"])
    for id_ in (1, 2):
        with pytest.raises(errors.ConflictError):
            client.set_keys("t", [id_], ["b"])
    assert client.get("t", keys=["a", "b"]).found.tolist() == [True, False]


def test_of_calls_that_race_for_a_row_one_wins(client, monkeypatch):
    monkeypatch.setenv("PS_TAKEOVER", "1")
    client.create_table("t", 2)
    with ThreadPoolExecutor() as pool:
        calls = {key: pool.submit(client.set_keys, "t", [1], [key]) for key in "abc"}
    (winner,) = (key for key, call in calls.items() if not call.exception())
    assert sum(isinstance(call.exception(), errors.ConflictError) for call in calls.values()) == 2
    assert client.get_keys("t", [1]) == [winner]


def test_a_table_does_not_borrow_the_keys_of_one_that_ends_in_its_name(client):
    fill(client, "item", [1]), fill(client, "other.item", [1])
    client.set_keys("other.item", [1], ["a"])
    assert client.get_keys("item", [1]) == [None]
    with pytest.raises(errors.NotFoundError, match="'item' has no text keys"):
        client.get("item", keys=["a"])


def test_keys_change_neither_the_listing_nor_the_progress(any_client):
    fill(any_client, "t", [1], step=7)
    before = any_client.tables(), any_client.progress()
    any_client.set_keys("t", [1], ["a"])
    assert (any_client.tables(), any_client.progress()) == before
    assert any_client.create_snapshot("s").progress == before[1]


def test_a_subscriber_to_all_tables_hears_nothing_of_keys(client):
    fill(client, "t", [1])
    client.set_keys("t", [1], ["a"])
    seen = set()
    with client.subscribe() as subscription:
        for event in subscription:
            if isinstance(event, events.CopyFinished) and event.table == "t":
                client.set_keys("t", [2], ["b"])
                fill(client, "last", [1])
            if (table := getattr(event, "table", None)) is not None:
                seen.add(getattr(table, "name", table))
            if "last" in seen:
                break
    assert seen == {"t", "last"}


def test_snapshots_labels_and_rollbacks_have_the_keys_of_their_time(any_client):
    fill(any_client, "t", [1, 2])
    any_client.set_keys("t", [1], ["a"])
    any_client.promote(any_client.create_snapshot("s").name)
    any_client.set_keys("t", [2], ["a"], replace=True)
    assert any_client.get("t", keys=["a"]).ids.tolist() == [2]
    assert any_client.get("t", keys=["a"], label="production").ids.tolist() == [1]
    any_client.rollback("s")
    assert any_client.get_keys("t", [1, 2]) == ["a", None]


def test_setting_keys_leaves_a_model_that_was_rolled_back_locked(client):
    fill(client, "t", [1])
    client.rollback(client.create_snapshot("s").name)
    client.set_keys("t", [1], ["a"])
    with pytest.raises(errors.FencedError, match="rolled back"):
        fill(client, "t", [2])


def test_a_table_takes_its_keys_along_when_it_is_dropped(any_client):
    fill(any_client, "t", [1])
    any_client.set_keys("t", [1], ["a"])
    any_client.drop_table("t")
    fill(any_client, "t", [1])
    assert any_client.get_keys("t", [1]) == [None]


def test_no_other_table_may_have_the_name_of_a_table_of_keys(client):
    with pytest.raises(errors.InvalidInputError, match="kept for the text keys"):
        client.create_table("t#keys", 4)


def test_keys_that_a_shard_has_lost_are_named_and_hold_up_nothing_else(start_fleet):
    shards, ids = start_fleet([1, 1]), np.arange(20)
    with Client(shards[0].address) as client:
        fill(client, "t", ids)
        client.set_keys("t", ids, keys := list(map(str, ids)))
        shards[1].wipe()
        shards[1].start()
        wait_until(lambda: history_of(client).lost)
        with client.writer() as writer:
            writer.declare(TableSchema("t", 4), replace=True)
            writer.put("t", ids, np.ones((20, 4), np.float32), 2)
            writer.end_replace("t")
        assert client.create_snapshot("s").progress.settled
        with pytest.raises(errors.NotReadyError, match="lost text keys of table 't'"):
            client.get("t", keys=keys)
        client.drop_table("t#keys")
        client.set_keys("t", ids, keys)
        assert client.get("t", keys=keys).found.all()
