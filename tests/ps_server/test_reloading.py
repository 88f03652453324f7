"""Certificates and tokens that change under running shards and clients."""

import shutil
import signal

import pytest

from ps_client import Client, Credentials, errors
from ps_tools import secrets
from tests.support.servers import ServerProcess, wait_until
from tests.support.tables import Mirror, as_dict, random_rows

OLD, NEW = "o" * 32, "n" * 32


class Mount:
    """A folder that changes as Kubernetes changes a mounted secret: by swapping one link."""

    def __init__(self, folder, source):
        self.folder, self._versions = folder, 0
        folder.mkdir()
        self.swap(source)
        for path in source.iterdir():
            (folder / path.name).symlink_to(f"..data/{path.name}")

    def swap(self, source):
        self._versions += 1
        shutil.copytree(source, self.folder / f"..{self._versions}")
        (self.folder / "..new").symlink_to(f"..{self._versions}")
        (self.folder / "..new").replace(self.folder / "..data")


def make(folder):
    secrets.create(folder, [], 1)
    return folder


def flags(folder):
    files = {"tls-cert": "tls.crt", "tls-key": "tls.key", "tls-client-ca": "ca.crt"}
    return [
        f"--{flag}={folder / name}" for flag, name in (files | {"token-file": "tokens"}).items()
    ]


def credentials(folder):
    own = {"cert": folder / "client.crt", "key": folder / "client.key"}
    return Credentials(token_file=folder / "write.token", ca=folder / "ca.crt", **own)


def admits(server, credentials):
    try:
        with Client(server.address, credentials=credentials, timeout=1) as client:
            client.tables()
    except (errors.UnavailableError, errors.UnauthenticatedError):
        return False
    return True


def logged(server, text, times=1):
    wait_until(lambda: server.log_path.read_text().count(text) >= times)


def test_swapped_secrets_replace_the_old_ones_without_a_signal(start_server, tmp_path):
    old, new = make(tmp_path / "old"), make(tmp_path / "new")
    mount = Mount(tmp_path / "mount", old)
    server = start_server(*flags(mount.folder))
    wait_until(lambda: admits(server, credentials(old)))
    mount.swap(new)
    wait_until(lambda: admits(server, credentials(new)))
    assert not admits(server, credentials(old))
    assert server.stop() == 0


@pytest.mark.slow
def test_half_written_files_leave_the_old_secrets_in_force(start_server, tmp_path):
    old, new = make(tmp_path / "old"), make(tmp_path / "new")
    server = start_server(*flags(live := shutil.copytree(old, tmp_path / "live")))
    shutil.copy(new / "tls.crt", live)  # whose key has not come yet
    (live / "tokens").write_text("read:0123")
    logged(server, "keeping the old", times=2)
    wait_until(lambda: admits(server, credentials(old)))
    shutil.copytree(new, live, dirs_exist_ok=True)
    wait_until(lambda: admits(server, credentials(new)))


def test_sighup_reaches_every_shard_of_a_supervisor_and_ends_none(tmp_path):
    (tmp_path / "tokens").write_text(f"admin:{OLD}")
    server = ServerProcess(tmp_path / "data", "--shards=2", f"--token-file={tmp_path / 'tokens'}")
    try:
        server.start().process.send_signal(signal.SIGHUP)
        logged(server, "reloaded the tokens", times=2)
        assert server.stop() == 0
    finally:
        server.kill()


def test_sighup_is_harmless_without_secrets(shared_server):
    shared_server.process.send_signal(signal.SIGHUP)
    logged(shared_server, "no certificates or token files to reload")
    assert admits(shared_server, Credentials())


def test_a_removed_token_loses_its_open_subscription(start_server, tmp_path):
    (tokens := tmp_path / "tokens").write_text(f"admin:{OLD}")
    server = start_server("--token-file", tokens)
    with Client(server.address, credentials=Credentials(token=OLD)) as client:
        subscription = client.subscribe()
        wait_until(lambda: subscription.connected)
        tokens.write_text(f"admin:{NEW}")
        with pytest.raises(errors.UnauthenticatedError):
            for _ in subscription:
                pass


@pytest.mark.slow
@pytest.mark.parametrize(("first", "tls"), [("server", True), ("client", True), ("server", False)])
def test_a_writer_and_a_follower_outlive_new_secrets(start_server, tmp_path, first, tls):
    old, new = make(tmp_path / "old"), make(tmp_path / "new")
    mounts = {side: Mount(tmp_path / side, old) for side in ("server", "client")}
    server_flags, own = flags(mounts["server"].folder), credentials(mounts["client"].folder)
    server = start_server(*(server_flags if tls else server_flags[-1:]))
    own, rows = own if tls else Credentials(token_file=own.token_file), random_rows(2)
    with Client(server.address, credentials=own) as client:
        client.create_table("t", dim=4)
        with client.writer() as writer, client.subscribe() as subscription:
            writer.put("t", [0], rows[:1], step=1)
            writer.flush()
            mirror = Mirror().follow(subscription, 1)
            mounts.pop(first).swap(new)
            wait_until(lambda: not admits(server, own))
            wait_until(lambda: first == "client" or subscription.errors >= 3)
            mounts.popitem()[1].swap(new)
            wait_until(lambda: admits(server, own))
            writer.put("t", [1], rows[1:], step=2)
            writer.flush()
            assert mirror.follow(subscription, 2).tables == {"t": as_dict([0, 1], rows)}
        assert len(client.tables()) == 1


@pytest.mark.slow
@pytest.mark.parametrize("length", [0, 100])
def test_a_half_written_client_key_is_a_passing_failure(start_server, tmp_path, length):
    folder = make(tmp_path / "secrets")
    server, key = start_server(*flags(folder)), (folder / "client.key").read_text()
    with Client(server.address, credentials=credentials(folder), timeout=2) as client:
        (folder / "client.key").write_text(key[:length])
        with pytest.raises(errors.UnavailableError):
            client.tables()
        (folder / "client.key").write_text(key)
        assert client.tables() == []
