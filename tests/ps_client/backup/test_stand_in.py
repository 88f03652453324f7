"""When a reader that was given a backup need not wait for shards that are away."""

import pytest

from ps_client import Client
from ps_client.backup.stand_in import without_waiting
from ps_client.connection import endpoint
from tests.support.backups import SCHEMAS, Model, rows_of
from tests.support.inspecting import Inspector
from tests.support.servers import free_port


@pytest.fixture
def saved(client, tmp_path):
    (model := Model(client, SCHEMAS[:1], rows=5)).train()
    Inspector(client).text("backup", tmp_path)
    return model


@pytest.fixture
def absent(client):
    with Client(f"127.0.0.1:{free_port()}", client.model) as absent:
        yield absent


def test_a_named_snapshot_is_read_at_once(saved, absent, tmp_path):
    (name,) = saved.at
    assert rows_of(without_waiting(absent, str(tmp_path), name, None)) == saved.rows


def test_nobody_waits_for_a_server_that_was_never_named(saved, client, tmp_path, monkeypatch):
    monkeypatch.setattr(endpoint, "DEFAULT_PORT", free_port())
    with Client(model=client.model) as unnamed:
        assert rows_of(without_waiting(unnamed, str(tmp_path), None, None)) == saved.rows


@pytest.mark.parametrize("snapshot", [None, "only on the shards"])
def test_shards_that_may_be_ahead_are_waited_for(saved, absent, tmp_path, caplog, snapshot):
    assert without_waiting(absent, str(tmp_path), snapshot, None) is None
    assert "waiting up to 30 s for the shards" in caplog.text


def test_shards_that_answer_are_not_passed_over(saved, client, tmp_path):
    (name,) = saved.at
    assert without_waiting(client, str(tmp_path), name, None) is None
