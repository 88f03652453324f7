"""`ps-valkey` as a process without torch, between a real server and a real cluster or node."""

import os
import signal
import urllib.request

import numpy as np
import psutil
import pytest
import redis

from ps_client import Client, TableSchema, errors
from ps_core.quantize import encode_rows
from serving_hooks.follower.loop import Follower
from serving_hooks.follower.status import Status
from serving_hooks.valkey.connection import connect
from serving_hooks.valkey.keys import KeyScheme
from serving_hooks.valkey.seen import SeenIds
from serving_hooks.valkey.sink import ValkeySink
from tests.support.certificates import Secrets
from tests.support.followers import SMALL_LOG, overrun_the_log
from tests.support.servers import free_port, wait_until
from tests.support.valkey import Cluster, FollowerProcess, Node, Reader

pytestmark = pytest.mark.slow  # they need Valkey, Redis or Kvrocks

EDGES = [-(2**63), -1, 0, 5, 2**31, 2**32 + 5, 2**63 - 1]
RIGHTS = "+eval +hget +hmget +hset +hdel +hkeys +hlen +unlink +info +command +cluster|slots +asking"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    yield cluster
    cluster.close()


def on(*programs):
    """Runs a test with each of these as its `node`."""
    return pytest.mark.parametrize("node", programs, indirect=True)


@pytest.fixture
def node(tmp_path, request):
    program = getattr(request, "param", "valkey-server")
    node = Node(tmp_path, password="s3cret-word", program=program)
    (tmp_path / "password").write_text("s3cret-word\n")
    node.flags = ["--url", node.url, "--password-file", tmp_path / "password"]
    yield node
    node.kill()


@pytest.fixture
def start(tmp_path):
    started = []

    def start(client, *flags, **options):
        flags = ["--address", client.address, "--model", client.model, "--partitions", 13, *flags]
        started.append(FollowerProcess(tmp_path / f"{len(started)}.log", *flags, **options))
        return started[-1]

    yield start
    for follower in started:
        follower.kill()
        print(follower.output)


def follow_here(client, url, scheme):
    status = Status(client, "here")
    sink = ValkeySink(client, status, lambda: connect([url]), scheme)
    return Follower(client, status, sink, None), status


class Table:
    """A table on the server, and a plain dict of what it should hold."""

    def __init__(self, client, name="user", dim=6):
        self.client, self.name, self.dim = client, name, dim
        self.rows, self.step = {}, 0
        self._rng = np.random.default_rng(0)
        client.create_table(name, dim)

    def change(self, put=(), delete=()):
        self.step += 1
        put, delete = np.array(put, np.int64), np.array(delete, np.int64)
        rows = self._rng.standard_normal((len(put), self.dim), np.float32)
        with self.client.writer() as writer:
            writer.put(self.name, put, rows, self.step)
            writer.delete(self.name, delete, self.step)
        self.rows |= dict(zip(put.tolist(), rows, strict=True))
        for row_id in delete.tolist():
            self.rows.pop(row_id, None)

    def expected(self, encoding="exact"):
        return {i: encode_rows(row[None], encoding).tobytes() for i, row in self.rows.items()}

    def check(self, reader, encoding="exact"):
        """The status must not claim a step before its rows are there."""
        wait_until(lambda: reader.meta("status").get("step") == self.step)
        assert reader.rows(self.name) == self.expected(encoding)


@pytest.mark.parametrize("encoding", ["exact", "int8"])
def test_a_cluster_gets_the_copy_then_changes_and_deletes(client, cluster, start, encoding):
    table, reader = Table(client, "odd {name}: é"), Reader(cluster.client, client.model)
    table.change(put=[*EDGES, *range(100, 400)])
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
    table.change(put=[*EDGES, *range(100, 400)])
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


def test_it_reaches_valkey_over_tls_by_a_spare_url(client, start, tmp_path, request):
    folder, port = Secrets(tmp_path / "secrets").folder, free_port()
    files = ["--tls-cert-file", folder / "server.pem", "--tls-key-file", folder / "server.key"]
    node = Node(tmp_path, "--tls-port", str(port), "--tls-auth-clients", "no", *files)
    request.addfinalizer(node.kill)
    dead = Node(tmp_path)
    dead.kill()
    table = Table(client)
    table.change(put=EDGES)
    secure = f"rediss://127.0.0.1:{port}?ssl_ca_certs={folder / 'ca.pem'}"
    start(client, "--url", dead.url, "--url", secure)
    table.check(Reader(node.client, client.model))


def test_a_url_of_a_replica_is_passed_over_for_its_primary(tmp_path, request):
    node = Node(tmp_path)
    request.addfinalizer(node.kill)
    replica = Node(tmp_path, "--replicaof", "127.0.0.1", str(node.port))
    request.addfinalizer(replica.kill)
    with connect([replica.url, node.url]) as found:
        assert found.info()["tcp_port"] == node.port


def test_a_second_follower_takes_over_and_another_layout_is_refused(client, node, start):
    table, reader = Table(client), Reader(node.client, client.model)
    table.change(put=range(20))
    first = start(client, *node.flags)
    table.check(reader)
    other = start(client, *node.flags, "--encoding", "int8")
    assert other.process.wait(60) == 1
    assert "--encoding exact --partitions 13" in other.output
    start(client, *node.flags)
    assert first.process.wait(60) == 1
    assert "a newer ps-valkey now writes" in first.output
    table.change(put=[3], delete=[4])
    table.check(reader)


@pytest.mark.parametrize(
    ("node", "url", "message"),
    [
        ("valkey-server", "redis://:wrong-word@127.0.0.1:{}", "Valkey refused access"),
        ("valkey-server", "http://:wrong-word@127.0.0.1:{}", "a Valkey URL is redis://"),
        ("kvrocks", "redis://:wrong-word@127.0.0.1:{}", "Valkey refused access"),
        ("kvrocks", "redis://user:wrong-word@127.0.0.1:{}", "check the --url"),
    ],
    indirect=["node"],
)
def test_a_bad_url_or_password_is_one_line_that_hides_the_password(
    client, node, start, url, message
):
    follower = start(client, env={"PS_VALKEY_URL": url.format(node.port)})
    assert follower.process.wait(60) == 1
    (line,) = follower.output.splitlines()
    assert message in line
    assert "wrong-word" not in line


@pytest.mark.parametrize(
    ("rights", "database", "plant", "message"),
    [
        ("-hset", "", (), "Valkey refused access"),
        ("-cluster|slots", "", (), "Valkey refused access"),
        ("+select", "/1", (), "refused a command: .*check the --url"),
        ("", "", ("SET", "foreign"), "another --namespace"),
        ("", "", ("HSET", "layout", "foreign"), "another --namespace"),
    ],
)
def test_what_retrying_cannot_mend_ends_it(client, cluster, rights, database, plant, message):
    rules = ["reset", "on", ">word", "~ps:*", *RIGHTS.split(), *rights.split()]
    for node in cluster.nodes:
        node.client.execute_command("ACL", "SETUSER", "limited", *rules)
    layout = KeyScheme(client.model, client.model, partitions=3)
    if plant:
        cluster.client.execute_command(plant[0], layout.key(0, "meta"), *plant[1:])
    url = cluster.url.replace("//", "//limited:word@") + database
    _, status = follow_here(client, url, layout)
    try:
        with pytest.raises(errors.PSError, match=message):
            status.wait(lambda: False, 60)
    finally:
        status.stopping.set()


def test_a_node_that_may_evict_rows_is_warned_of(node, tmp_path, caplog):
    node.client.config_set("maxmemory", "1gb")
    for policy in ("noeviction", "volatile-lru", "allkeys-lru"):
        node.client.config_set("maxmemory-policy", policy)
        connect([node.url], tmp_path / "password").close()
    (warning,) = caplog.messages
    assert "allkeys-lru" in warning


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


def test_sigterm_ends_it_whichever_thread_gets_the_signal(client, node, start):
    table = Table(client)
    table.change(put=[1])
    follower = start(client, *node.flags)
    table.check(Reader(node.client, client.model))
    # A signal for a thread's id is the process's, but that thread is the first to be offered it.
    threads = sorted(thread.id for thread in psutil.Process(follower.process.pid).threads())
    os.kill(next(each for each in threads if each != follower.process.pid), signal.SIGTERM)
    assert follower.process.wait(60) == 0


def test_a_newer_format_is_refused_untouched(client, node, start):
    key = Reader(node.client, client.model).key(0, "meta")
    node.client.hset(key, "layout", '{"format": 2}')
    follower = start(client, *node.flags)
    assert follower.process.wait(60) == 1
    assert "has format 2" in follower.output
    assert node.client.keys() == [key.encode()]


@pytest.mark.parametrize("count", [0, 100, 100_000])
def test_seen_ids_are_found_in_memory_and_on_disk(count):
    ids = np.random.default_rng(0).integers(-(2**62), 2**62, count) * 2
    seen = SeenIds()
    for part in np.array_split(ids, 7):
        seen.add(part)
    assert seen.holds(ids).all()
    assert not seen.holds(np.append(ids + 1, 2**63 - 1)).any()
    seen.close()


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
