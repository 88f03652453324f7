"""Scans and text keys with a fallback. tests/mobility/test_fallback.py has the lookups."""

import numpy as np
import pytest

from ps_client import Client
from ps_client.connection import Endpoint
from tests.support.inspecting import Inspector, fill
from tests.support.servers import free_port

IDS = np.arange(10)


@pytest.fixture
def mirror(client, shared_fleet):
    """The address of a mirror of the client's model."""
    fill(client, "t", IDS)
    client.set_keys("t", [1], ["a"])
    client.promote(client.create_snapshot("good").name)
    Inspector(client).text("mirror", "--to", shared_fleet[0].address)
    return shared_fleet[0].address


@pytest.fixture
def stranded(client, mirror):
    """A client whose own fleet is away."""
    with Client(f"127.0.0.1:{free_port()}", client.model, timeout=2, fallback=mirror) as stranded:
        yield stranded


def test_a_scan_of_a_named_snapshot_goes_to_the_fallback(stranded):
    assert sum(map(len, stranded.scan("t", snapshot="good"))) == len(IDS)


def test_keys_by_label_come_from_the_fallback(stranded):
    assert stranded.get_keys("t", [1, 2], label="production") == ["a", None]


def test_a_scan_of_its_own_fleet_has_the_clients_whole_timeout(client, mirror, monkeypatch):
    timeouts, call = [], Endpoint.call

    def recording(endpoint, method, request, timeout, *rest):
        timeouts.append(timeout)
        return call(endpoint, method, request, timeout, *rest)

    with Client(client.address, client.model, timeout=600, fallback=mirror) as reader:
        batches = reader.scan("t", label="production")
        monkeypatch.setattr(Endpoint, "call", recording)
        assert sum(map(len, batches)) == len(IDS)
    assert set(timeouts) == {600}
