"""`ps-valkey` is exact again after it, the server or Valkey has failed."""

import os
import signal

import psutil
import pytest
import redis

from ps_client import Client
from serving_hooks.valkey.keys import KeyScheme
from tests.serving_hooks.valkey.helpers import Table, follow_here, on
from tests.support.followers import SMALL_LOG, overrun_the_log
from tests.support.inspecting import ODD_IDS
from tests.support.servers import wait_until
from tests.support.valkey import Node, Reader

pytestmark = pytest.mark.slow  # they need Valkey, Redis or Kvrocks


def test_after_its_own_crash_it_resumes_without_a_copy(client, cluster, start):
    table, reader = Table(client), Reader(cluster.client, client.model)
    table.change(put=range(500))
    follower = start(client, "--url", cluster.url)
    table.check(reader)
    wait_until(
        lambda: all(cluster.client.hget(reader.key(p, "state"), "selection") for p in range(13))
    )
    table.change(put=range(250, 600))
    follower.kill()
    table.change(put=[1, 2], delete=range(100, 300))
    # A copy would mend this row. Resuming does not touch it.
    cluster.client.hset(reader.key(0, "rows:user"), "0", "marker")
    follower.start()
    wait_until(lambda: reader.meta("status").get("step") == table.step)
    assert reader.rows("user") == table.expected() | {0: b"marker"}


@pytest.mark.thorough
def test_away_past_the_log_it_drops_deleted_rows_and_dropped_tables(start_fleet, cluster, start):
    fleet = start_fleet([1, 2], *SMALL_LOG)
    with Client(fleet[0].address, "away") as client:
        Table(client, "old").change(put=range(20))
        table, reader = Table(client), Reader(cluster.client, "away")
        table.change(put=range(500))
        follower = start(client, "--url", cluster.url)
        table.check(reader)
        assert follower.stop() == 0
        client.drop_table("old")
        table.change(put=[1, 900], delete=range(100, 300))
        overrun_the_log(client)
        follower.start()
        table.check(reader)
    assert (list(reader.tables()), reader.rows("old")) == (["user"], {})


def test_an_empty_replacement_server_never_empties_valkey(server, node, start):
    reader = Reader(node.client, "default")
    with Client(server.address) as client:
        table = Table(client)
        table.change(put=range(50))
        follower = start(client, *node.flags)
        table.check(reader)
        assert follower.stop() == 0
    server.wipe()
    server.start()
    node.client.delete(reader.key(3, "state"))  # so that it has to ask for a full copy
    with Client(server.address) as table.client:
        table.client.create_table("user", table.dim)
        table.change(put=[7])
        follower.start()
        table.check(reader)


@on("valkey-server", "kvrocks")
def test_a_node_that_restarts_empty_is_filled_again_though_nothing_changes(client, node, start):
    table, reader = Table(client), Reader(node.client, client.model)
    table.change(put=range(200))
    start(client, *node.flags)
    table.check(reader)
    node.kill()
    node.start()
    wait_until(lambda: reader.rows("user") == table.expected())


def test_a_kvrocks_cluster_is_followed_through_a_kill_and_a_dropped_table(
    client, start, tmp_path, request
):
    nodes, topology = [], []
    for index, slots in enumerate(["0-8191", "8192-16383"]):
        nodes.append(node := Node(tmp_path, "--cluster-enabled", "yes", program="kvrocks"))
        request.addfinalizer(node.kill)
        topology.append(f"{str(index) * 40} 127.0.0.1 {node.port} master - {slots}")
    for node in nodes:
        node.client.execute_command("CLUSTERX", "SETNODES", "\n".join(topology), 1)
    table = Table(client)
    table.change(put=[*ODD_IDS, *range(100, 400)])
    follower = start(client, "--url", nodes[0].url)
    table.check(Reader(redis.RedisCluster.from_url(nodes[0].url, protocol=2), client.model))

    nodes[1].kill()
    table.change(put=range(300, 500), delete=[-1, *range(100, 200)])
    nodes[1].start(empty=False)
    reader = Reader(redis.RedisCluster.from_url(nodes[0].url, protocol=2), client.model)
    table.check(reader)
    assert "has lost writes" not in follower.output
    client.drop_table(table.name)
    wait_until(lambda: not reader.tables())
    assert not reader.rows(table.name)


def test_a_slot_that_moves_loses_nothing(client, cluster, start):
    table, reader = Table(client), Reader(cluster.client, client.model)
    table.change(put=range(100))
    follower = start(client, "--url", cluster.url)
    table.check(reader)
    state = reader.key(1, "state")
    slot, port = cluster.client.keyslot(state), cluster.client.get_node_from_key(state).port
    old, new, other = sorted((pair[0] for pair in cluster.pairs), key=lambda n: n.port != port)
    new.cluster("SETSLOT", slot, "IMPORTING", old.cluster("MYID"))
    old.cluster("SETSLOT", slot, "MIGRATING", new.cluster("MYID"))
    old.client.migrate("127.0.0.1", new.port, [state], 0, 10_000)
    table.change(put=range(50, 150), delete=range(20))
    wait_until(lambda: "errorstat_TRYAGAIN" in old.client.info("errorstats"))
    old.client.migrate("127.0.0.1", new.port, old.cluster("GETKEYSINSLOT", slot, 1000), 0, 10_000)
    table.change(put=[1, 14])
    for primary in (new, old, other):
        primary.cluster("SETSLOT", slot, "NODE", new.cluster("MYID"))
    table.check(reader)
    assert "has lost writes" not in follower.output


def test_a_cluster_that_stalls_is_reported_and_does_not_hold_up_a_stop(
    client, cluster, start, monkeypatch
):
    table = Table(client)
    table.change(put=range(20))
    process = start(client, "--url", cluster.url)
    table.check(Reader(cluster.client, client.model))
    monkeypatch.setattr("serving_hooks.valkey.retries.TIMEOUT_SECONDS", 0.2)
    for primary, _ in cluster.pairs:
        primary.client.client_pause(120_000, all=False)
    follower, status = follow_here(client, cluster.url, KeyScheme("idle", client.model))
    try:
        wait_until(lambda: "does not answer" in status.stats().last_error)
        assert process.stop() == 0
    finally:
        for primary, _ in cluster.pairs:
            primary.client.client_unpause()
        status.stopping.set()
        follower.join()


def test_sigterm_ends_it_whichever_thread_gets_the_signal(client, node, start):
    table = Table(client)
    table.change(put=[1])
    follower = start(client, *node.flags)
    table.check(Reader(node.client, client.model))
    # A signal for a thread's id is the process's, but that thread is the first to be offered it.
    threads = sorted(thread.id for thread in psutil.Process(follower.process.pid).threads())
    os.kill(next(each for each in threads if each != follower.process.pid), signal.SIGTERM)
    assert follower.process.wait(60) == 0


def test_it_is_exact_again_after_a_failover_loses_the_last_writes(client, cluster, start):
    """This one comes last, since it leaves the cluster without one of its nodes."""
    table, reader = Table(client), Reader(cluster.client, client.model)
    table.change(put=range(300))
    primary, replica = cluster.pairs[1]
    follower = start(client, "--url", primary.url)
    table.check(reader)
    wait_until(
        lambda: all(cluster.client.hget(reader.key(p, "state"), "selection") for p in range(13))
    )
    offset = primary.client.info("replication")["master_repl_offset"]
    wait_until(lambda: replica.client.info("replication")["slave_repl_offset"] >= offset)

    # Cut replication for good, so that the next writes are acknowledged and then lost.
    replica.client.config_set("masterauth", "wrong")
    replica.client.config_set("masteruser", "nobody")
    primary.client.client_kill_filter(_type="replica")
    table.change(put=range(200, 400), delete=range(100))
    table.check(reader)
    os.kill(follower.process.pid, signal.SIGSTOP)
    primary.kill()
    wait_until(lambda: replica.role == "master")
    alive = [node for node in cluster.nodes if node is not primary]
    wait_until(lambda: all(b"cluster_state:ok" in node.cluster("INFO") for node in alive))
    reader = Reader(cluster.connect(), client.model)
    assert reader.rows("user") != table.expected()

    os.kill(follower.process.pid, signal.SIGCONT)
    wait_until(lambda: reader.rows("user") == table.expected())
    assert "has lost writes" in follower.output
    assert follower.output.count("taking a full copy") == 1
