"""`ps-valkey` beside text keys, and on a fleet in which one shard has lost history."""

import numpy as np
import pytest

from ps_client import Client, TableSchema
from tests.serving_hooks.valkey.helpers import Table
from tests.support.servers import wait_until
from tests.support.valkey import Reader

pytestmark = pytest.mark.slow  # they need Valkey

LIVE_AND_LABEL = pytest.mark.parametrize(
    "label", [(), ("--label", "production")], ids=["live", "label"]
)


@LIVE_AND_LABEL
def test_text_keys_stay_out_of_valkey_and_do_not_hold_its_step_back(client, node, start, label):
    table, reader = Table(client), Reader(node.client, client.model)
    table.change(put=range(20))
    client.set_keys("user", [1, 2], ["apple", "pear"])
    client.promote(client.create_snapshot("a").name)
    follower = start(client, *node.flags, *label)
    table.check(reader)
    client.set_keys("user", [3], ["plum"])
    table.change(put=range(15, 25), delete=[1])
    client.promote(client.create_snapshot("b").name)
    table.check(reader)
    assert list(reader.tables()) == ["user"] and not node.client.keys("*#*")
    assert follower.output.count("taking a full copy") == 1


@pytest.fixture
def shards(start_fleet):
    return start_fleet([1, 1])


@pytest.fixture
def table(shards):
    with Client(shards[0].address) as client:
        table = Table(client)
        table.change(put=range(200))
        client.promote(client.create_snapshot("a").name)
        yield table


def refill(table):
    """Send the table whole, with other rows, as a trainer that starts would."""
    table.step += 1
    table.rows = {i: np.full(table.dim, i, np.float32) for i in range(100, 300)}
    with table.client.writer(takeover=True) as writer:
        writer.declare(TableSchema(table.name, table.dim), replace=True)
        writer.put(table.name, list(table.rows), np.stack(list(table.rows.values())), table.step)
        writer.end_replace(table.name)
    table.client.promote(table.client.create_snapshot("b").name)


@LIVE_AND_LABEL
@pytest.mark.thorough
def test_valkey_keeps_a_lost_shards_rows_until_it_is_refilled(shards, table, node, start, label):
    reader = Reader(node.client, "default")
    follower = start(table.client, *node.flags, *label)
    table.check(reader)
    shards[1].wipe()
    shards[1].start()
    wait_until(lambda: "lost history" in follower.output)
    assert follower.stop() == 0
    follower.start()
    wait_until(lambda: "lost history" in follower.output)
    assert reader.rows("user") == table.expected() and reader.meta("status")["ready"]
    refill(table)
    table.check(reader)


@LIVE_AND_LABEL
@pytest.mark.thorough
def test_a_new_namespace_is_not_ready_until_a_lost_shard_is_refilled(
    shards, table, node, start, label
):
    reader = Reader(node.client, "default")
    shards[1].wipe()
    shards[1].start()
    follower = start(table.client, *node.flags, *label)
    wait_until(lambda: "lost history" in follower.output)
    assert not reader.meta("status").get("ready")
    refill(table)
    table.check(reader)
