"""`ps-valkey` as a process without torch, between a real server and a real cluster or node."""

import urllib.request

import numpy as np
import pytest

from ps_client import TableSchema
from serving_hooks.follower.snapshots import choose_snapshot
from serving_hooks.valkey.keys import KeyScheme
from serving_hooks.valkey.sink import ValkeySink
from tests.serving_hooks.valkey.helpers import RIGHTS, Table, follow_here, on
from tests.support.inspecting import ODD_IDS, Inspector
from tests.support.servers import free_port, wait_until
from tests.support.valkey import Reader

pytestmark = pytest.mark.slow  # they need Valkey, Redis or Kvrocks


@pytest.mark.parametrize("encoding", ["exact", "int8"])
def test_a_cluster_gets_the_copy_then_changes_and_deletes(client, cluster, start, encoding):
    table, reader = Table(client, "odd {name}: é"), Reader(cluster.client, client.model)
    table.change(put=[*ODD_IDS, *range(100, 400)])
    for node in cluster.nodes:  # with no more rights than docs/valkey.md asks for
        node.client.execute_command(
            "ACL", "SETUSER", "feeder", "on", ">word", "~ps:*", *RIGHTS.split()
        )
    url = cluster.url.replace("//", "//feeder:word@")
    follower = start(client, "--url", url, "--encoding", encoding)
    table.check(reader, encoding)
    table.change(put=range(300, 500), delete=[-1, 2**63 - 1, 350])
    table.check(reader, encoding)
    assert reader.tables()[table.name]["encoding"] == encoding
    assert all(primary.client.keys(f"*:{client.model}:rows:*") for primary, _ in cluster.pairs)
    client.drop_table(table.name)
    wait_until(lambda: not reader.tables())
    assert not reader.rows(table.name)
    assert follower.stop() == 0


@on("valkey-server", "redis-server", "kvrocks")
def test_one_node_gets_chosen_tables_of_every_kind_and_reports_metrics(client, node, start):
    bias = TableSchema.for_tensor("net.bias", [3], "int64", kind="buffer")
    client.create_table("net.slots", 4, num_rows=9, raw_ids=True)
    client.create_table("ignored", 4)
    row = np.array([[0, 1, 2, 15]], np.float32)
    with client.writer() as writer:
        writer.declare(bias)
        writer.put("net.bias", [0], np.array([[1, 2, 3]]), 1)
        writer.put("net.slots", [8], row, 1, raw_ids=[-2])
        writer.put("ignored", [1], row, 1)
    port, reader = free_port(), Reader(node.client, "a b")
    flags = ["--table", "bias", "--table", "slots", "--namespace", "a b", "--metrics-port", port]
    start(client, *node.flags, *flags, env={"PS_VALKEY_ENCODING": "int4"})
    wait_until(lambda: reader.meta("status").get("ready"))

    assert reader.rows("net.bias") == {0: np.array([1, 2, 3]).tobytes()}
    scale_bias = np.array([1, 0], np.float16).tobytes()
    assert reader.rows("net.slots") == {8: b"\x10\xf2" + scale_bias + np.int64(-2).tobytes()}
    assert {name: (t["encoding"], t["shape"]) for name, t in reader.tables().items()} == {
        "net.bias": ("exact", [3]),
        "net.slots": ("int4", None),
    }
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    metrics = opener.open(f"http://127.0.0.1:{port}/metrics").read().decode()
    labels = f'{{model="{client.model}",name="valkey-a b"}}'
    for name, value in {"rows_applied_total": 2, "step": 1, "recoveries_total": 0}.items():
        assert f"ps_valkey_{name}{labels} {value}.0" in metrics


def test_on_a_label_it_goes_forwards_and_back_and_copies_again_only_if_cut_short(
    client, node, start
):
    table, reader, expected = Table(client), Reader(node.client, client.model), {}
    for name, put, delete in (("a", range(200), ()), ("b", range(190, 210), range(10))):
        table.change(put, delete)
        expected[client.create_snapshot(name).name] = table.expected()
    table.change(put=range(300))

    def promote(name):
        client.promote(name)
        wait_until(lambda: reader.meta("status").get("snapshot") == name)
        assert reader.rows("user") == expected[name]

    follower = start(client, *node.flags, "--label", "production")
    for name in "aba":
        promote(name)
    assert follower.output.count("taking a full copy") == 1
    follower.kill()
    follower.start()
    promote("b")
    assert "taking a full copy" not in follower.output
    # What a kill in the middle of a switch to "a" leaves: some of its rows, and the old cursor.
    follower.kill()
    node.client.hset(reader.key(0, "rows:user"), "0", expected["a"][0])
    node.client.hdel(reader.key(0, "state"), "selection")
    follower.start()
    wait_until(lambda: reader.rows("user") == expected["b"])


def test_a_switch_that_is_taken_back_turns_round_at_once_and_without_a_copy(
    client, node, monkeypatch, tmp_path
):
    tables, reader = [Table(client, name) for name in "xy"], Reader(node.client, client.model)
    for name in "ab":
        expected = [table.expected() for table in tables]
        for table in tables:
            table.change(put=range(50, 200), delete=[ord(name)])
        client.create_snapshot(name)
    write, choice = ValkeySink.write, choose_snapshot(client, "production", None)

    def take_back(sink, changes):
        write(sink, changes)
        if changes:
            monkeypatch.undo()
            client.promote("a")
            wait_until(lambda: choice.wait(0).name == "a")

    client.promote("a")
    scheme = KeyScheme(client.model, client.model, partitions=13)
    follower, status = follow_here(client, node.url, scheme, choice, tmp_path / "password")
    try:
        assert status.wait(lambda: status.ready, 60)
        monkeypatch.setattr(ValkeySink, "write", take_back)
        client.promote("b")
        wait_until(lambda: status.stats().rows_applied > 2 * 150)
        wait_until(lambda: reader.meta("status").get("snapshot") == "a")
        assert [reader.rows(table.name) for table in tables] == expected
        assert (status.stats().switches, status.stats().table_copies) == (1, 2)
    finally:
        status.stopping.set()
        follower.join()
        choice.close()


def test_num_rows_follows_a_table_that_grows_and_overflowing_rows_are_zeros(client, node, start):
    reader = Reader(node.client, client.model)
    client.create_table("user", 2, num_rows=3)
    start(client, *node.flags, "--encoding", "int8")
    wait_until(lambda: reader.tables().get("user", {}).get("num_rows") == 3)
    client.create_table("user", 2, num_rows=8)
    wait_until(lambda: reader.tables()["user"]["num_rows"] == 8)
    with client.writer() as writer:
        writer.put("user", [7], np.array([[-7e4, 0]], np.float32), 1)
    assert wait_until(lambda: reader.rows("user")) == {7: bytes(6)}


@pytest.mark.parametrize("label", [(), ("--label", "production")])
def test_it_follows_a_move_to_a_fleet_of_another_size(client, shared_fleet, node, start, label):
    table, reader = Table(client), Reader(node.client, client.model)
    table.change(put=range(200))
    client.promote(client.create_snapshot("a").name)
    follower = start(client, *node.flags, *label)
    table.check(reader)
    Inspector(client).text("move", "--yes", "--to", shared_fleet[0].address)
    table.change(put=range(190, 210), delete=range(10))
    client.promote(client.create_snapshot("b").name)
    table.check(reader)
    assert not label or follower.output.count("taking a full copy") == 1
