import numpy as np
import pytest
import torch

import serving_hooks
from ps_client import Client, TableSchema, errors
from tests.support.inspecting import Inspector
from tests.support.servers import wait_until

IDS = np.arange(100)


def release(client, value, count=100):
    with client.writer() as writer:
        writer.declare(TableSchema("t", 2, num_rows=100, state_key="weight"))
        writer.put("t", IDS[:count], np.full((count, 2), value, np.float32), value)
    client.promote(client.create_snapshot(f"v{value}").name)


def mirror(source, target):
    Inspector(source).text("mirror", "--to", target.address)


def read(client):
    return client.get("t", IDS, label="production").snapshot


@pytest.fixture
def source(server, there):
    with Client(server.address, there.model) as client:
        release(client, 1)
        mirror(client, there)
        yield client


@pytest.mark.slow
def test_reads_by_label_go_to_the_fallback_and_come_back(server, source, there, monkeypatch):
    release(source, 2)
    monkeypatch.setenv("PS_FALLBACK", there.address)
    with Client(source.address, source.model, timeout=2) as client:
        assert read(client) == "v2"
        server.pause()
        assert read(client) == client.pool({"t": (IDS, [0])}, label="latest").snapshot == "v1"
        assert sum(map(len, client.scan("t", label="production"))) == 100
        with pytest.raises(errors.UnavailableError):
            client.get("t", IDS)  # a mirror's live rows are not the model's
        server.resume()
        wait_until(lambda: read(client) == "v2")
        server.wipe()
        server.start()
        assert read(client) == "v1"


def test_a_label_that_was_removed_is_not_read_from_the_fallback(here, there):
    release(here, 1)
    mirror(here, there)
    here.remove_label("production")
    with (
        Client(here.address, here.model, fallback=there.address) as client,
        pytest.raises(errors.NotFoundError, match="no label 'production'"),
    ):
        read(client)


def follow(client, **options):
    model = torch.nn.Embedding(100, 2)
    return model, serving_hooks.follow(
        model, client.address, model_name=client.model, label="production", **options
    )


@pytest.mark.slow
def test_a_replica_switches_on_the_fallback_by_changed_rows(server, source, there):
    model, replica = follow(source, fallback=there.address)
    with replica:
        replica.wait_until_ready(60)
        release(source, 2, count=10)
        wait_until(lambda: replica.snapshot == "v2")
        mirror(source, there)
        server.kill()
        there.promote("v1")
        wait_until(lambda: replica.snapshot == "v1")
        assert set(model.weight.flatten().tolist()) == {1} and replica.stats().rows_applied == 120


@pytest.mark.slow
def test_a_replica_does_not_go_back_to_a_fallback_that_lags(server, source, there):
    release(source, 2)
    _, replica = follow(source, fallback=there.address)
    with replica:
        replica.wait_until_ready(60)
        server.kill()
        _, newcomer = follow(source, fallback=there.address)
        with newcomer:  # whose wait for the dead fleet is as long
            newcomer.wait_until_ready(60)
            assert (newcomer.snapshot, replica.snapshot) == ("v1", "v2")
            server.start()
            wait_until(lambda: newcomer.snapshot == "v2")
        assert replica.stats().switches == 1


@pytest.mark.slow
@pytest.mark.parametrize("label", ["production", None])
def test_a_replica_follows_a_move(here, there, label):
    release(here, 1)
    model = torch.nn.Embedding(100, 2)
    with serving_hooks.follow(model, here.address, model_name=here.model, label=label) as replica:
        replica.wait_until_ready(60)
        Inspector(here).text("move", "--to", there.address, "--yes")
        release(there, 2, count=10)
        wait_until(lambda: model.weight[:, 0].tolist() == [2] * 10 + [1] * 90)
        assert not label or replica.stats().rows_applied == 110
