import numpy as np
import pytest

from ps_client import Client, errors
from ps_client.sources.replication import Delivery
from ps_tools.cli.meter import logged
from ps_tools.mobility.recovery import recover
from tests.support.backups import SCHEMAS, Model
from tests.support.copies import registry, rows_at, state_of_slices, write_slices
from tests.support.inspecting import Inspector
from tests.support.servers import make_fleet, start_all
from tests.support.tables import DictSource, random_rows

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    shards = make_fleet(tmp_path_factory.mktemp("wiped"), [1, 1], "--cache-size", "16MiB")
    yield start_all(shards)
    for shard in shards:
        shard.kill()


@pytest.fixture
def client(shards, model_name):
    with Client(shards[0].address, model_name) as client:
        yield client


@pytest.fixture
def url(tmp_path):
    return str(tmp_path / "backup")


def wipe(*shards):
    for shard in shards:
        shard.wipe()
    start_all(shards)


def released_and_trained_on(client, url, schemas=SCHEMAS):
    model = Model(client, schemas)
    client.promote(first := model.train(), message="good")
    client.tag(first, {"auc": 0.8})
    model.train(10, deleted=2)
    Inspector(client).text("backup", url)
    return model


@pytest.mark.parametrize("lost", [[1], [0, 1]])
def test_shards_get_back_their_own_rows_snapshots_and_labels(shards, client, url, lost):
    model = released_and_trained_on(client, url)
    before = registry(client), client.progress()
    wipe(*(shards[index] for index in lost))

    done = Inspector(client).json("recover", url)
    assert (registry(client), client.progress()) == before
    assert {name: rows_at(client, name) for name in model.at} == model.at
    assert rows_at(client) == model.rows
    ids = np.array([id_ for rows in model.rows.values() for id_ in rows])
    own = np.isin(client.placement().shard_of(ids), lost).sum()
    assert (done["shards"], done["warnings"]) == (lost, []) and own <= done["rows"] < 1.1 * own
    assert "lack nothing" in Inspector(client).text("recover", url)


def test_reads_are_refused_until_a_recovery_that_was_cut_short_is_finished(
    shards, client, url, monkeypatch
):
    ids = np.arange(50)
    write_slices(client, ids, 1)
    client.create_snapshot("a")
    Inspector(client).text("backup", url)
    wipe(*shards)
    end = Delivery.end

    def all_but_serve(delivery, request):
        if request.serve:
            raise errors.PSError("cut short")
        end(delivery, request)

    with monkeypatch.context() as patch:
        patch.setattr(Delivery, "end", all_but_serve)
        Inspector(client).error("recover", url)
    with pytest.raises(errors.NotReadyError, match="has lost history"):
        client.get("sliced", ids)
    assert Inspector(client).json("recover", url)["rows"] == 0
    assert state_of_slices(client, [0, 49]) == [[1, 1], [3, 3]]


def test_latest_is_the_backups_snapshot_when_only_healthy_shards_have_newer(shards, client, url):
    model = released_and_trained_on(client, url, SCHEMAS[:1])
    saved = client.labels()["latest"].snapshot
    client.promote(saved, "kept")
    client.promote(newer := model.train(50), "canary")
    wipe(shards[1])

    warnings = " ".join(Inspector(client).json("recover", url)["warnings"])
    assert f"'canary' points at '{newer}'" in warnings and f"rollback {saved}" in warnings
    assert client.labels()["latest"].snapshot == saved
    assert client.get("ebc.user", np.arange(200), label="latest").snapshot == saved
    assert rows_at(client, saved) == model.at[saved] and not client.progress().settled


def test_what_was_rolled_back_after_the_backup_stays_rolled_back(shards, client, url):
    model = released_and_trained_on(client, url, SCHEMAS[:1])
    good = client.rollback(client.labels()["production"].snapshot).name
    before = registry(client), client.progress()
    wipe(shards[0])

    assert Inspector(client).json("recover", url)["live"] == good
    assert (registry(client), client.progress()) == before and rows_at(client) == model.at[good]


def test_live_rows_that_would_not_fit_the_other_shards_stay_lost(shards, client, url):
    model = released_and_trained_on(client, url, SCHEMAS[:1])
    saved = client.labels()["latest"].snapshot
    write_slices(client, np.arange(50), 1)
    wipe(shards[1])

    assert f"`ps-inspect rollback {saved}`" in Inspector(client).error("recover", url)
    assert rows_at(client, client.labels()["production"].snapshot)
    with pytest.raises(errors.NotReadyError):
        client.get("ebc.user", np.arange(200))
    client.rollback(saved)
    assert rows_at(client) == model.rows


def test_recovering_all_models_from_a_url_without_backups_fails(client, tmp_path):
    assert "holds no backups" in Inspector(client).error("recover", tmp_path, "--all-models")


def test_a_model_that_cannot_be_recovered_does_not_hold_up_the_others(shards, client, url):
    with Client(client.address, client.model + "-next") as other:
        released_and_trained_on(client, url, SCHEMAS[:1])
        model = released_and_trained_on(other, url, SCHEMAS[:1])
        write_slices(client, np.arange(50), 1)
        wipe(shards[1])
        result = Inspector(client).run("recover", url, "--all-models")
        assert result.exit_code == 1 and "ps-inspect rollback" in result.stderr
        assert rows_at(other) == model.rows


def test_releases_come_back_beside_a_writer_whose_rows_are_left_alone(shards, client, url):
    model = released_and_trained_on(client, url, SCHEMAS[:3])
    release = client.labels()["production"].snapshot
    wipe(*shards)
    newer = Model(client, SCHEMAS[:3], rows=50)
    with client.writer() as writer:
        for schema in newer.schemas:
            writer.declare(schema)
        writer.put_many(newer.change())
        writer.flush()
        assert Inspector(client).json("recover", url)["labels"] == ["production"]
        writer.put_many(newer.change(5))
    assert rows_at(client, release) == model.at[release] and rows_at(client) == newer.rows
    assert [each.name for each in client.models()] == [client.model]
    client.rollback(release)
    assert rows_at(client) == model.at[release]


def test_what_was_deleted_on_purpose_does_not_come_back_unattended(client, url):
    released_and_trained_on(client, url, SCHEMAS[:1])
    release = client.labels()["production"].snapshot
    client.remove_label("production")
    client.delete_snapshot(release)
    assert not recover(client, url, logged, unattended=True)
    Inspector(client).text("retire", "--yes")
    assert not recover(client, url, logged, unattended=True)
    assert client.tables() == client.snapshots() == []


@pytest.mark.parametrize("lost", [[1], [0, 1]])
def test_text_keys_come_back_with_their_rows(shards, client, url, lost):
    model, keys = Model(client, SCHEMAS[:1]), list("abcdefgh")
    model.train()
    client.set_keys(table := SCHEMAS[0].name, range(8), keys)
    model.train(10)
    Inspector(client).text("backup", url)
    wipe(*(shards[index] for index in lost))
    Inspector(client).text("recover", url)
    assert client.get_keys(table, range(8)) == keys
    assert client.get_keys(table, range(8), label="latest") == keys


def test_text_keys_come_back_beside_a_writer_that_has_refilled_the_rows(shards, client, url):
    ids, keys = np.arange(20), [f"key {each}" for each in range(20)]
    with client.writer() as writer:
        (source := DictSource()).set(ids, random_rows(20, source.schema.dim))
        writer.track(source)
        writer.flush()
        client.set_keys(table := source.schema.name, ids, keys)
        client.create_snapshot("keyed")
        Inspector(client).text("backup", url)
        wipe(shards[1])
        writer.flush()
        client.create_snapshot("without keys")
        Inspector(client).text("backup", url)
        assert not recover(client, url, logged, unattended=True).keys
        with pytest.raises(errors.NotReadyError, match=r"lost text keys.*ps-inspect recover"):
            client.get(table, keys=keys)

        assert recover(client, url, logged).keys == [table]
        writer.flush()
        assert client.get(table, keys=keys).ids.tolist() == ids.tolist()
        assert not recover(client, url, logged)
