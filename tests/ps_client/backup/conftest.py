import uuid

import pytest

from ps_client import Client
from tests.support.backups import on_server
from tests.support.inspecting import Inspector


@pytest.fixture
def fresh(shared_server):
    """Makes a client of a model that has no tables."""
    clients = []

    def make():
        clients.append(Client(shared_server.address, f"model-{uuid.uuid4().hex[:12]}"))
        return clients[-1]

    yield make
    for client in clients:
        client.close()


@pytest.fixture
def restored(fresh):
    def restore(url, *options):
        Inspector(client := fresh()).text("import", url, *options)
        return on_server(client)

    return restore
