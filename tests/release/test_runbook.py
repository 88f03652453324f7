"""Puts real shards into each trouble of docs/runbook.md, and runs that section's commands."""

import contextlib
import os

import numpy as np
import pytest

from ps_client import Client, errors
from tests.chaos.disks import Disk
from tests.release.pages import commands_by_section, open_terminal, run, serving
from tests.support.servers import ServerProcess, free_port, wait_until

pytestmark = pytest.mark.slow

COMMANDS = commands_by_section("runbook.md")
IDS = np.arange(100)


@pytest.fixture(autouse=True)
def terminal(tmp_path, monkeypatch):
    open_terminal(tmp_path / "operator", monkeypatch)
    monkeypatch.setenv("PS_BACKUP", str(tmp_path / "backups"))


def release(client, value):
    """Promote a snapshot in which every value is `value`."""
    client.create_table("item", dim=4)
    with client.writer() as writer:
        writer.put("item", IDS, np.full((len(IDS), 4), value, np.float32), step=value)
    client.promote(client.create_snapshot(f"release-{value}").name)


def values(client, **version):
    return set(client.get("item", IDS, **version).rows.flat)


@pytest.fixture
def shards(start_fleet, monkeypatch):
    shards = start_fleet([1, 1])
    monkeypatch.setenv("PS_ADDRESS", shards[0].address)
    return shards


@pytest.fixture
def client(shards):
    """A client of a fleet that has had two releases."""
    with Client() as client:
        release(client, 1)
        release(client, 2)
        yield client


def test_the_sections_that_have_commands_are_those_tested_here():
    assert [section for section, commands in COMMANDS.items() if commands] == [
        "Before trouble",
        "A lost disk",
        "A bad release",
        "A full disk",
        "Growing the fleet",
    ]


def test_a_lost_disk_is_refilled(shards, client):
    run(*COMMANDS["Before trouble"])
    shards[1].wipe()
    shards[1].start()
    with Client(timeout=1) as impatient, pytest.raises(errors.PSError, match="lost"):
        values(impatient)
    run(*COMMANDS["A lost disk"])
    assert values(client) == values(client, label="production") == {2}


def test_a_bad_release_is_undone(client):
    withdraw, roll_back = COMMANDS["A bad release"]
    run(withdraw)
    assert (values(client, label="production"), values(client)) == ({1}, {2})
    run(roll_back)
    assert values(client) == values(client, label="latest") == {1}


def fill(disk):
    with disk.root() as root:
        ballast = os.open("ballast", os.O_WRONLY | os.O_CREAT, dir_fd=root)
    with os.fdopen(ballast, "wb", buffering=0) as file:
        for size in (1 << 20, 4096):
            with contextlib.suppress(OSError):
                while True:
                    file.write(bytes(size))
                    os.fsync(ballast)


def test_a_full_disk_takes_writes_again(tmp_path, monkeypatch):
    """Without the right to mount a small disk, the commands run on one that has room."""
    with contextlib.ExitStack() as cleanup:
        disk = Disk(tmp_path / "disk", cleanup)
        server = ServerProcess(disk.path / "data")
        server.log_path = tmp_path / "server.log"
        cleanup.callback(server.kill)
        monkeypatch.setenv("PS_ADDRESS", server.start().address)
        monkeypatch.setenv("OLD_SNAPSHOT", "old")
        monkeypatch.setenv("UNUSED_MODEL", "unused")
        client = cleanup.enter_context(Client())
        release(cleanup.enter_context(Client(model="unused")), 1)
        client.create_table("large", dim=1000)
        rows = np.random.default_rng(0).random((2000, 1000), np.float32)
        with client.writer() as writer:
            writer.put("large", range(len(rows)), rows, step=0)
        client.create_snapshot("old")
        client.drop_table("large")  # so that only the snapshot holds its 8 MB
        release(client, 1)
        wait_until(lambda: client.models()[0].row_bytes < rows.nbytes)
        if not disk.lacking:
            fill(disk)
            with pytest.raises(errors.ExhaustedError):
                client.create_snapshot("refused")

        for commands in COMMANDS["A full disk"]:
            run(commands)
        release(client, 2)
        assert [model.name for model in client.models()] == ["default"]
        assert [snapshot.name for snapshot in client.snapshots()] == ["release-1", "release-2"]


def test_a_fleet_grows_under_an_open_client(client, monkeypatch):
    first = free_port()
    while (free_port(), free_port()) != (first + 1, first + 2):
        first = free_port()
    monkeypatch.setenv("NEW_PORT", str(first))
    monkeypatch.setenv("NEW_ADDRESS", new := f"127.0.0.1:{first}")
    start, move = COMMANDS["Growing the fleet"]
    with serving(start), Client(new) as moved:
        run(move)
        assert len(moved.stats()) == 3 and values(moved, label="production") == {2}
        release(client, 3)
        assert values(moved, label="production") == {3}
