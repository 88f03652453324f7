import pytest

from ps_client import Client, errors
from ps_client.sources.fleet import FleetSource
from ps_client.sources.loader import copy_model
from tests.support.certificates import Secrets
from tests.support.inspecting import ADAGRAD, ODD_IDS, Inspector, contents, fill, stored


def test_a_model_moves_to_a_fleet_of_another_size_with_all_that_its_rows_have(client, fleet_client):
    written = {
        "user": fill(client, "user", [*ODD_IDS, *range(10, 900)], state=ADAGRAD, step=8),
        "mch": fill(client, "mch", range(60), num_rows=60, raw_ids=True, step=8),
        "empty": fill(client, "empty", [], step=8),
    }
    assert "digests match" in Inspector(client).text("copy", "--to", fleet_client.address)
    assert [t.schema for t in fleet_client.tables()] == [t.schema for t in client.tables()]
    for name, batch in written.items():
        assert contents(stored(fleet_client, name)) == contents(batch)
    assert (fleet_client.progress().step, fleet_client.progress().settled) == (8, True)
    assert "--replace" in Inspector(client).error("copy", "--to", fleet_client.address)


def test_a_model_is_not_copied_onto_itself_by_any_of_its_addresses(fleet_client, shared_fleet):
    fill(fleet_client, "t", [1])
    arguments = ["copy", "--to", shared_fleet[1].address, "--replace"]
    assert "onto itself" in Inspector(fleet_client).error(*arguments)


def test_one_table_can_be_brought_back_from_a_snapshot(client):
    good = fill(client, "a", range(5))
    client.create_snapshot("s")
    fill(client, "a", range(9), seed=1)
    later = fill(client, "b", [1])
    Inspector(client).text("copy", "a", "--snapshot", "s", "--replace")
    assert [contents(stored(client, n)) for n in "ab"] == [contents(good), contents(later)]


def disturbing(phase_name, victim):
    def meter(phase, total):
        if phase == phase_name:
            with victim.writer() as writer:
                writer.put("t", [3], [[0.0] * 4])
        return lambda done: None

    return meter


def test_a_source_that_changes_leaves_the_copy_loading_until_it_is_repeated(client, fleet_client):
    fill(client, "t", range(10))
    meter = disturbing("Sending rows", client)
    with pytest.raises(errors.NotReadyError, match="changed while it was read"):
        copy_model(FleetSource.of(client), fleet_client, meter, overwrite=False, takeover=False)
    assert fleet_client.table("t").loading
    Inspector(client).text("copy", "--to", fleet_client.address, "--replace")
    assert not fleet_client.table("t").loading
    assert contents(stored(fleet_client, "t")) == contents(stored(client, "t"))


def test_a_copy_that_differs_fails_its_digest(client, fleet_client):
    fill(client, "t", range(10))
    meter = disturbing("Comparing digests", fleet_client)
    with pytest.raises(errors.CorruptionError, match="differs from its source"):
        copy_model(FleetSource.of(client), fleet_client, meter, overwrite=False, takeover=False)


def test_every_command_works_over_mutual_tls_with_tokens(client, start_server, tmp_path):
    secrets = Secrets(tmp_path / "secrets")
    server = start_server("--cache-size", "8MiB", *secrets.server_flags(mutual=True))
    batch = fill(client, "t", range(20))
    (tmp_path / "token").write_text(secrets.tokens["write"] + "\n")
    pems = {"ca": "ca.pem", "cert": "client.pem", "key": "client.key"}
    flags = [f"--to-tls-{kind}={secrets.folder / name}" for kind, name in pems.items()]
    Inspector(client).text(
        "copy", "--to", server.address, "--to-token-file", tmp_path / "token", *flags
    )

    tls = {f"PS_TLS_{kind.upper()}": str(secrets.folder / name) for kind, name in pems.items()}
    with Client(server.address, client.model, credentials=secrets.credentials(mutual=True)) as safe:
        reader, writer, admin = (
            Inspector(safe, {**tls, "PS_TOKEN": token}) for token in secrets.tokens.values()
        )
        path = tmp_path / "t.parquet"
        writer.text("snapshot", "create", "s")
        for arguments in (
            *(["tables"], ["get", "t", 1], ["scan", "t"], ["describe", "t"], ["stats"]),
            *(["top", "--count", 1], ["tail", "--count", 1], ["snapshot", "list"]),
            *(["diff", "s"], ["export", path]),
        ):
            assert reader.text(*arguments)
        assert "write role" in reader.error("import", path, "--replace")
        writer.text("import", path, "--replace")
        for arguments in (["drop", "t"], ["rollback", "s"], ["snapshot", "delete", "s"]):
            assert "admin role" in writer.error(*arguments)
            admin.text(*arguments)
        assert "PS_TOKEN" in Inspector(safe, tls).error("tables")
        assert contents(stored(safe, "t")) == contents(batch)
