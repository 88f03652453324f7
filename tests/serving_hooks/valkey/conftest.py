"""A cluster for each module, a node for each test, and `ps-valkey` between them and a server."""

import pytest

from tests.support.valkey import Cluster, FollowerProcess, Node


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    yield cluster
    cluster.close()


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
