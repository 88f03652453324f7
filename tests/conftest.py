import contextlib
import functools
import os
import uuid
from pathlib import Path

import pytest
from hypothesis import settings

from ps_client import Client
from tests.support.processes import Parent
from tests.support.released import check_out
from tests.support.servers import ServerProcess, make_fleet, start_all

os.environ.setdefault("OMP_NUM_THREADS", "1")
for name in list(os.environ):
    if name.startswith("PS_") or name == "LOCAL_RES_PORT":  # tests aim only at their own servers
        del os.environ[name]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def forking_servers(tmp_path_factory):
    with contextlib.ExitStack() as cleanup, pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("parent")
        parent = functools.cache(lambda: Parent("tests.support.server_parent", folder, cleanup))
        patch.setattr(ServerProcess, "parent", staticmethod(parent))
        yield


@pytest.fixture
def started():
    """Servers to kill when the test ends."""
    servers = []
    yield servers
    for server in servers:
        server.kill()


@pytest.fixture
def start_server(tmp_path, started):
    def start(*flags):
        started.append(ServerProcess(tmp_path / f"server-{len(started)}", *flags))
        return started[-1].start()

    return start


@pytest.fixture
def start_fleet(tmp_path, started):
    def start(capacities, *flags):
        shards = make_fleet(tmp_path, capacities, *flags)
        started.extend(shards)
        return start_all(shards)

    return start


@pytest.fixture
def server(start_server):
    """A server of the test's own, to kill or wipe."""
    return start_server()


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    """For tests that leave the process alone and keep to their own model."""
    server = ServerProcess(tmp_path_factory.mktemp("shared") / "data", "--cache-size", "64MiB")
    yield server.start()
    server.kill()


@pytest.fixture(scope="session")
def shared_fleet(tmp_path_factory):
    """Like `shared_server`, but three shards with capacities 1:2:5."""
    shards = make_fleet(tmp_path_factory.mktemp("fleet"), [1, 2, 5], "--cache-size", "16MiB")
    yield start_all(shards)
    for shard in shards:
        shard.kill()


@pytest.fixture
def model_name():
    return f"model-{uuid.uuid4().hex[:12]}"


@pytest.fixture
def client(shared_server, model_name):
    with Client(shared_server.address, model_name) as client:
        yield client


@pytest.fixture(params=["lone", "fleet"])
def any_client(request, model_name):
    """For what must hold of a fleet as it does of one server."""
    lone = request.param == "lone"
    found = request.getfixturevalue("shared_server" if lone else "shared_fleet")
    with Client((found if lone else found[-1]).address, model_name) as client:
        yield client


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """A checkout of the last release, for `ServerProcess.source`. Tests that use it are slow."""
    return check_out(tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="session")
def criteo_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the Criteo samples are not in ../shared/data")
    return folder
