"""How `ps-valkey` finds its nodes, and what it refuses."""

import pytest

from ps_client import errors
from serving_hooks.valkey.connection import connect
from serving_hooks.valkey.keys import KeyScheme
from tests.serving_hooks.valkey.helpers import RIGHTS, Table, follow_here
from tests.support.certificates import Secrets
from tests.support.inspecting import ODD_IDS
from tests.support.servers import free_port
from tests.support.valkey import Node, Reader

pytestmark = pytest.mark.slow  # they need Valkey, Redis or Kvrocks


def test_it_reaches_valkey_over_tls_by_a_spare_url(client, start, tmp_path, request):
    folder, port = Secrets(tmp_path / "secrets").folder, free_port()
    files = ["--tls-cert-file", folder / "server.pem", "--tls-key-file", folder / "server.key"]
    node = Node(tmp_path, "--tls-port", str(port), "--tls-auth-clients", "no", *files)
    request.addfinalizer(node.kill)
    dead = Node(tmp_path)
    dead.kill()
    table = Table(client)
    table.change(put=ODD_IDS)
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


def test_a_node_that_may_evict_rows_is_refused(node, tmp_path):
    node.client.config_set("maxmemory", "1gb")
    for policy in ("noeviction", "volatile-lru"):
        node.client.config_set("maxmemory-policy", policy)
        connect([node.url], tmp_path / "password").close()
    node.client.config_set("maxmemory-policy", "allkeys-lru")
    with pytest.raises(errors.InvalidInputError, match=r"^with maxmemory-policy allkeys-lru"):
        connect([node.url], tmp_path / "password")


def test_a_cluster_is_refused_if_any_of_its_nodes_may_evict_rows(cluster):
    other = cluster.nodes[-1].client
    other.config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
    try:
        with pytest.raises(errors.InvalidInputError, match="maxmemory-policy allkeys-lru"):
            connect([cluster.url])
    finally:
        other.config_set("maxmemory", "0", "maxmemory-policy", "noeviction")


def test_a_newer_format_is_refused_untouched(client, node, start):
    key = Reader(node.client, client.model).key(0, "meta")
    node.client.hset(key, "layout", '{"format": 2}')
    follower = start(client, *node.flags)
    assert follower.process.wait(60) == 1
    assert "has format 2" in follower.output
    assert node.client.keys() == [key.encode()]
