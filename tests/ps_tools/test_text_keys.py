"""Text keys in ps-inspect: from files, in listings, and on every way out of a fleet."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import xxhash
from safetensors.numpy import load_file

from ps_client import Client, TableSchema
from ps_client.snapshots.history import history_of
from tests.support.importing import IDS, MATRIX, VECTORS, parquet, refusal
from tests.support.inspecting import Inspector, fill
from tests.support.servers import wait_until

NAMES = ["Äpfel", "<script>alert(1)</script>", "\x1b[31mred", "10"]


@pytest.fixture
def inspect(client, tmp_path):
    path = parquet(tmp_path / "item.parquet", {"item_id": IDS, "name": NAMES, "emb": VECTORS})
    Inspector(client).text("import", path, "--key-column", "name")
    return Inspector(client)


def assert_has_the_keys(client):
    assert client.get("item", keys=NAMES).rows.tolist() == MATRIX.tolist()
    assert client.get_keys("item", IDS) == NAMES


@pytest.mark.parametrize("name", ["test_glove.txt", "lee_fasttext.vec"])
def test_the_neighbors_of_a_word_are_those_of_a_numpy_search(client, criteo_data, name):
    lines = (criteo_data / name).read_text().splitlines()[name.endswith(".vec") :]
    words = [line.split(" ")[0] for line in lines]
    vectors = np.float32([line.split()[1:] for line in lines]).astype(float)
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    inspect = Inspector(client)
    inspect.text("import", criteo_data / name, "--name", "words")
    assert client.get_keys("words", range(len(words))) == words
    for query in (0, 3, 40):
        nearest = np.argsort(-(units @ units[query]))[1:11]
        found = inspect.json("neighbors", "words", words[query])["rows"]
        assert [row["key"] for row in found] == [words[n] for n in nearest]


def test_a_key_column_stands_beside_the_ids(client, inspect):
    assert_has_the_keys(client)
    assert [(t["name"], t["text_keys"]) for t in inspect.json("tables")] == [("item", True)]


def test_keys_alone_give_ids_that_no_order_changes(client, tmp_path):
    parquet(tmp_path / "item" / "a.parquet", {"name": NAMES[2:], "emb": VECTORS[2:]})
    parquet(tmp_path / "item" / "b.parquet", {"name": NAMES[:2], "emb": VECTORS[:2]})
    Inspector(client).text("import", tmp_path / "item", "--key-column", "name")
    got = client.get("item", keys=NAMES)
    assert got.rows.tolist() == MATRIX.tolist()
    assert got.ids.view("u8").tolist() == [xxhash.xxh3_64_intdigest(n.encode()) for n in NAMES]


def test_an_array_of_a_npz_file_may_hold_the_keys(client, tmp_path):
    np.savez(tmp_path / "m.npz", ids=IDS, words=NAMES, item=MATRIX)
    assert "--key-column" in refusal(client, tmp_path / "m.npz")
    Inspector(client).text("import", tmp_path / "m.npz", "--key-column", "words")
    assert_has_the_keys(client)


def test_a_file_that_gives_a_row_two_keys_is_refused(client, tmp_path):
    path = parquet(tmp_path / "t.parquet", {"id": [1, 2, 3, 1], "k": list("abcd"), "v": VECTORS})
    assert "'a' and 'd' would share the row with id 1" in refusal(client, path, "--key-column", "k")


def test_get_takes_keys_and_shows_them(inspect):
    found = inspect.json("get", "item", "Äpfel", "pear")
    assert [(r["id"], r["key"], r["found"]) for r in found] == [
        (13, "Äpfel", True),
        (None, "pear", False),
    ]


def test_a_number_that_is_both_an_id_and_a_key_is_asked_about(inspect):
    assert "pass --id or --key" in inspect.error("get", "item", "10")
    assert [inspect.json("get", "item", "10", how)[0]["id"] for how in ("--id", "--key")] == [
        10,
        11,
    ]


def test_history_follows_a_key_from_row_to_row(client, inspect):
    client.create_snapshot("s")
    client.set_keys("item", [17], ["Äpfel"], replace=True)
    assert [each["id"] for each in inspect.json("history", "item", "Äpfel")["history"]] == [13, 17]
    assert "Äpfel" in inspect.text("history", "item", "17")


@pytest.mark.parametrize(
    "command", ["scan item", "rank item", "describe item", "neighbors item 13", "diff s"]
)
def test_listings_show_keys_as_text(client, inspect, command):
    client.create_snapshot("s")
    fill(client, "item", IDS, dim=3)
    text = inspect.text(*command.split())
    assert "Äpfel" in text and "\\x1b[31mred" in text
    assert "\x1b" not in text and "#key" not in text


def test_the_report_shows_keys_as_text(client, inspect, tmp_path):
    client.create_snapshot("s")
    with client.writer() as writer:
        writer.put("item", [10], MATRIX[1:2] * 1e6, 1)
    inspect.run("report", tmp_path / "r.html", "--live")
    page = (tmp_path / "r.html").read_text()
    assert "<bdi>&lt;script&gt;alert(1)" in page and "id 10 &#39;&lt;script" in page
    assert "<script>alert" not in page and "#key" not in page


def test_parquet_has_the_keys_as_a_column(inspect, tmp_path):
    inspect.text("export", tmp_path / "out.parquet")
    table = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert dict(zip(table["id"], table["key"], strict=True)) == dict(zip(IDS, NAMES, strict=True))


def test_a_state_dict_has_no_keys(inspect, tmp_path):
    assert "keys were left out" in inspect.run("export", tmp_path / "m.safetensors").stderr
    assert set(load_file(tmp_path / "m.safetensors")) == {"item.weight", "item.weight:ids"}


@pytest.mark.parametrize("way", ["e.parquet", "e.safetensors", "backup", "copy"])
def test_choosing_a_table_brings_its_keys(client, inspect, fleet_client, tmp_path, way):
    if way == "backup":
        client.create_snapshot("s")
        inspect.text("backup", tmp_path / way)
    elif way != "copy":
        inspect.text("export", tmp_path / way, "item", "--state")
    if way == "copy":
        summary = inspect.json("copy", "item", "--to", fleet_client.address)
    else:
        summary = Inspector(fleet_client).json("import", tmp_path / way, "item")
    assert [table["name"] for table in summary["tables"]] == ["item"]
    assert_has_the_keys(fleet_client)


def test_a_backup_of_changes_has_the_keys_that_were_set_since(
    client, inspect, fleet_client, tmp_path
):
    for name in ("first", "second"):
        client.set_keys("item", [13], [name], replace=True)
        client.create_snapshot(name)
        inspect.text("backup", tmp_path / "backup")
    Inspector(fleet_client).text("import", tmp_path / "backup")
    assert fleet_client.get_keys("item", IDS) == ["second", *NAMES[1:]]


@pytest.mark.slow
def test_a_backup_keeps_the_keys_that_a_shard_has_lost(start_fleet, fleet_client, tmp_path):
    shards, ids, url = start_fleet([1, 1]), np.arange(20), tmp_path / "backup"
    back_up = ["backup", url, "--keep", 1, "--keep-hours", 0]
    with Client(shards[0].address) as client:
        fill(client, "t", ids)
        client.set_keys("t", ids, keys := [f"key {each}" for each in ids])
        client.create_snapshot("keyed")
        Inspector(client).text(*back_up)
        shards[1].wipe()
        shards[1].start()
        wait_until(lambda: history_of(client).lost)
        with client.writer() as writer:  # as a trainer refills the rows
            writer.declare(TableSchema("t", 4), replace=True)
            writer.put("t", ids, np.ones((20, 4), np.float32), 2)
            writer.end_replace("t")
        for name in ("later", "last"):
            client.create_snapshot(name)
            backup = Inspector(client).json(*back_up)
    assert [each["name"] for each in backup["snapshots"]] == ["keyed", "last"]
    Inspector(fleet_client).text("import", url, "--snapshot", "keyed")
    assert fleet_client.get_keys("t", ids) == keys


def test_rows_that_replace_a_table_do_not_inherit_its_keys(client, inspect, tmp_path):
    path = parquet(tmp_path / "item.parquet", {"id": IDS, "emb": VECTORS})
    inspect.text("import", path, "--replace")
    assert client.get_keys("item", IDS) == [None] * 4
    assert "text_keys" not in inspect.json("tables")[0]
