"""`ps-inspect secrets`."""

import datetime
import json

import pytest
from cryptography import x509
from typer.testing import CliRunner

from ps_server.rpc.tokens import Role, Tokens
from ps_tools import secrets
from ps_tools.cli.app import app
from tests.support.deployments import run, tool


def inspect(*arguments):
    return CliRunner().invoke(app, ["secrets", *map(str, arguments)])


@pytest.fixture
def folder(tmp_path):
    assert inspect("create", tmp_path / "secrets", "10.1.2.3", "*.example.org").exit_code == 0
    return tmp_path / "secrets"


def files(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def hosts(folder):
    leaf = x509.load_pem_x509_certificate((folder / "tls.crt").read_bytes())
    names = leaf.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    return [str(name.value) for name in names]


def accepts(shard_files, client_files):
    """Whether a shard with one version of the files accepts a client with another."""
    rights = Tokens(shard_files["tokens"], "").find(f"Bearer {client_files['write.token'].strip()}")
    return rights is not None and rights.highest_role == Role.WRITE


def test_secrets_are_private(folder):
    private = (folder, folder / "ca.key", folder / "admin.token", folder / "rotation.json")
    assert not any(path.stat().st_mode & 0o077 for path in private)


def test_secrets_are_never_replaced(folder):
    before, again = files(folder), inspect("create", folder)
    assert again.exit_code == 1 and "never replaced" in again.output and files(folder) == before


@pytest.mark.parametrize("host", ["a,b", "shard:50051", "", "a.*.org"])
def test_a_bad_host_is_refused_before_anything_is_made(tmp_path, host):
    assert "is not a host" in inspect("create", tmp_path / "new", host).output
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("command", ["renew", "rotate"])
def test_a_foreign_folder_is_left_alone(tmp_path, command):
    assert "check the path" in inspect(command, tmp_path).output and not files(tmp_path)


def test_renewing_replaces_only_the_certificates(folder):
    before = files(folder)
    assert json.loads(inspect("renew", folder, "more.example", "10.1.2.3", "--json").output)
    changed = {name for name, text in files(folder).items() if text != before[name]}
    assert changed == {"tls.crt", "tls.key", "client.crt", "client.key"}
    assert hosts(folder) == ["localhost", "127.0.0.1", "10.1.2.3", "*.example.org", "more.example"]


@pytest.mark.slow
def test_an_ageing_authority_is_extended_and_stays_trusted(folder, tmp_path, monkeypatch):
    (old := tmp_path / "old.crt").write_text(files(folder)["ca.crt"])
    later = datetime.datetime.now(datetime.UTC) + datetime.timedelta(days=3400)
    monkeypatch.setattr(secrets, "_now", lambda: later)
    assert "authority was extended" in inspect("renew", folder).output
    for authority, days in ((old, 1), (folder / "ca.crt", 360)):
        when = str(int((later + datetime.timedelta(days)).timestamp()))
        verify = [tool("openssl"), "verify", "-x509_strict", "-attime", when, "-CAfile", authority]
        run(*verify, "-purpose", "sslserver", folder / "tls.crt")
        run(*verify, "-purpose", "sslclient", folder / "tls.crt", folder / "client.crt")


def test_shards_and_clients_may_be_one_rotation_apart(folder):
    versions = [files(folder)]
    for _ in range(3):
        inspect("rotate", folder)
        versions.append(files(folder))
    for shard, shard_files in enumerate(versions):
        for client, client_files in enumerate(versions):
            assert accepts(shard_files, client_files) == (abs(shard - client) <= 1)


def test_rotating_keeps_the_lines_that_were_added_by_hand(folder):
    added = f"# ads\nwrite(ads-*):{'a' * 16}\n"
    (folder / "tokens").write_text(files(folder)["tokens"] + added)
    inspect("rotate", folder)
    assert files(folder)["tokens"].endswith(added)


@pytest.mark.parametrize("position", [0, 1, 2], ids=["current", "next", "previous"])
def test_rotating_does_not_bring_a_revoked_token_back(folder, position):
    inspect("rotate", folder)
    revoked = json.loads(files(folder)["rotation.json"])["write"][position]
    (folder / "tokens").write_text(files(folder)["tokens"].replace(f"write:{revoked}\n", ""))
    for _ in range(2):
        shard_files = files(folder)
        assert inspect("rotate", folder).exit_code == 0
        assert revoked not in "".join(files(folder).values())
        assert accepts(shard_files, files(folder))


def test_a_folder_without_next_tokens_gets_them_before_it_rotates(folder):
    (folder / "rotation.json").unlink()
    (folder / "tokens").write_text(
        "".join(f"{role}:{files(folder)[f'{role}.token']}" for role in ("read", "write", "admin"))
    )
    first = files(folder)
    assert "run this again" in inspect("rotate", folder).output
    second = files(folder)
    inspect("rotate", folder)
    assert second["write.token"] == first["write.token"] != files(folder)["write.token"]
    assert accepts(second, files(folder))
