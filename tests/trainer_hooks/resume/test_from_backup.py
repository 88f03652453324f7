"""`resume` and `restore` with a backup, whatever has become of the shards."""

import shutil
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

import trainer_hooks
from ps_client import Client, errors
from ps_client.backup.archive import Archive
from ps_client.snapshots.history import history_of
from tests.support.backups import reported, start_backup
from tests.support.inspecting import Inspector
from tests.support.resuming import CrashError
from tests.support.servers import free_port, start_all, wait_until
from tests.support.state_dicts import assert_same_bits, assert_server_has
from tests.trainer_hooks.test_resume import Job

pytestmark = pytest.mark.slow


@pytest.fixture
def url(tmp_path, monkeypatch):
    monkeypatch.setenv("PS_BACKUP", folder := str(tmp_path / "backup"))
    return folder


@pytest.fixture
def own(server):
    with Client(server.address) as client:
        yield client


def train(client, stop, seed=0, **options):
    """Resume, train up to a snapshot at `stop`, and crash. Returns the first step and the state."""
    job, to = Job(seed), {"address": client.address, "model_name": client.model}
    with suppress(CrashError), job.resume(**to, **options) as stream:
        first = stream.step
        state = job.fit(first, stop)
        stream.async_snapshot(f"at-{stop}-of-{seed}").result(60)
        raise CrashError
    return first, state


def back_up(client, url):
    return Inspector(client).json("backup", url)


def wipe(server):
    server.wipe()
    server.start()


@pytest.mark.parametrize("wiped", [[0, 1], [1]], ids=["all", "one"])
def test_a_job_goes_on_bit_for_bit_and_refills_wiped_shards(start_fleet, url, wiped):
    shards = start_fleet([1, 1])
    with Client(shards[0].address) as client:
        train(client, 4)
        back_up(client, url)
        lineage = history_of(client).lineage
        train(client, 6, seed=1)  # which the backup never hears of
        for index in wiped:
            shards[index].wipe()
        for index in wiped:
            shards[index].start()
        first, state = train(client, 9, seed=2)
        assert first == 4
        assert_same_bits(state, Job().fit(0, 9))
        assert_server_has(client, state)
        assert (
            history_of(client).lineage == lineage and back_up(client, url)["progress"]["step"] == 9
        )
    history = Archive(url).newest().history
    assert history.descends_from(history.newest(), history.snapshots["at-4-of-0"])


def test_text_keys_come_back_with_a_job_that_resumes_onto_empty_shards(own, server, url):
    train(own, 2)
    table = next(table.name for table in own.tables() if table.kind == "embedding")
    own.set_keys(table, [3], ["BANANAS"])
    train(own, 3, seed=1)
    back_up(own, url)
    wipe(server)
    assert train(own, 4, seed=2)[0] == 3
    assert own.get(table, keys=["BANANAS"], label="latest").ids.tolist() == [3]


@pytest.mark.parametrize("first", ["trainer", "both"])
@pytest.mark.thorough
def test_a_job_and_a_recovering_watcher_may_meet_wiped_shards_in_any_order(
    start_fleet, url, tmp_path, first
):
    shards, log = start_fleet([1, 1]), tmp_path / "log"
    with Client(shards[0].address) as client, ExitStack() as stack:
        _, released = train(client, 2)
        client.promote("at-2-of-0")
        train(client, 4, seed=1)
        back_up(client, url)
        for shard in shards:
            shard.wipe()
        start_all(shards)
        if first == "trainer":
            train(client, 5, seed=2)
        watcher = start_backup(log, client, url, "--watch", "--recover", "--json")
        stack.callback(watcher.wait)
        stack.callback(watcher.kill)
        if first == "both":  # so that the job starts in the middle of the recovery, or just after
            wait_until(client.snapshots)
        _, state = train(client, 7, seed=3)
        assert_same_bits(state, Job().fit(0, 7))
        wait_until(lambda: "production" in history_of(client).labels)
        wait_until(lambda: "at-7-of-3" in [each["snapshot"] for each in reported(log)])
        assert_server_has(client, state)
        assert_server_has(client, released, snapshot="at-2-of-0")


@pytest.mark.parametrize(
    ("wiped", "label"), [([1], "production"), ([0, 1], "production"), ([1], "latest")]
)
def test_a_watcher_brings_snapshots_back_to_shards_that_an_idle_job_has_refilled(
    start_fleet, url, tmp_path, wiped, label
):
    shards, job = start_fleet([1, 1]), Job()

    def is_back():
        with suppress(errors.NotFoundError):
            return client.tables(label=label)

    with Client(shards[0].address) as client, ExitStack() as stack:
        stream = stack.enter_context(job.resume(address=client.address))
        released = job.fit(0, 2)
        stream.async_snapshot("release").result(60)
        if label != "latest":
            client.promote("release", label)
        back_up(client, url)
        for index in wiped:
            wipe(shards[index])
        stream.flush()
        assert not history_of(client).lost and not is_back()

        watcher = start_backup(tmp_path / "log", client, url, "--watch", "--recover")
        stack.callback(watcher.wait)
        stack.callback(watcher.kill)
        wait_until(is_back)
        assert_server_has(client, released, snapshot="release")


def test_shards_that_are_ahead_of_the_backup_win(client, url):
    train(client, 2)
    back_up(client, url)
    train(client, 4, seed=1)
    assert train(client, 5, seed=2)[0] == 4


def test_a_backup_of_an_abandoned_snapshot_is_not_newer(client, url):
    train(client, 2)
    train(client, 6, seed=1)
    back_up(client, url)
    client.rollback("at-2-of-0")
    client.delete_snapshot("at-6-of-1")
    assert train(client, 3, seed=2, takeover=True)[0] == 2


def test_a_backup_of_a_replaced_lineage_is_not_newer(own, server, url):
    train(own, 6)
    back_up(own, url)
    wipe(server)
    train(own, 2, seed=1, backup="")
    assert train(own, 3, seed=2)[0] == 2


def test_a_backup_is_newer_than_an_old_copy_of_the_disk(own, server, url, tmp_path):
    train(own, 2)
    server.stop()
    shutil.copytree(server.data_dir, tmp_path / "copy")
    server.start()
    train(own, 4, seed=1)
    back_up(own, url)
    server.wipe()
    (tmp_path / "copy").rename(server.data_dir)
    server.start()
    first, state = train(own, 6, seed=2)
    assert first == 4
    assert_same_bits(state, Job().fit(0, 6))


def test_a_rollback_that_the_backup_knows_of_outlives_the_shards(own, server, url):
    train(own, 2)
    back_up(own, url)
    train(own, 6, seed=1)
    back_up(own, url)
    own.rollback("at-2-of-0")
    back_up(own, url)
    wipe(server)
    assert train(own, 3, seed=2)[0] == 2


def test_a_new_lineage_does_not_expire_the_last_backup_of_the_old_one(client, url):
    _, state = train(client, 3)
    back_up(client, url)
    job = Job(seed=1)
    with trainer_hooks.attach(
        job.model, client.address, model_name=client.model, takeover=True
    ) as stream:
        for step in range(3):
            job.fit(step, step + 1)
            newest = stream.async_snapshot().result(60).name
            Inspector(client).text("backup", url, "--keep", 1, "--keep-hours", 0)
    assert list(Archive(url).newest().history.snapshots) == ["at-3-of-0", newest]
    options = {"model_name": client.model, "snapshot": "at-3-of-0", "progress": False}
    trainer_hooks.restore(model := Job(seed=2).model, client.address, backup=url, **options)
    assert_same_bits(model.state_dict(), state)


def test_a_backup_that_cannot_be_read_keeps_a_job_from_starting_at_step_0(client, url):
    (Path(url) / "manifests").mkdir(parents=True)
    (Path(url) / "manifests" / "0000000001.json").write_text("{")
    with pytest.raises(errors.NotReadyError, match="cannot be read"):
        train(client, 1)
    assert client.tables() == []


def test_a_retired_model_does_not_return_from_its_backup_unasked(client, url):
    train(client, 2)
    back_up(client, url)
    Inspector(client).text("retire", "--yes")
    with pytest.raises(errors.NotReadyError, match="was retired"):
        train(client, 3)


def test_restore_reads_a_label_from_a_backup_without_any_shard(client, url):
    _, state = train(client, 2)
    client.promote("at-2-of-0")
    train(client, 4, seed=1)
    back_up(client, url)
    model, nowhere = Job(seed=2).model, f"127.0.0.1:{free_port()}"
    options = {"model_name": client.model, "label": "production", "progress": False}
    assert trainer_hooks.restore(model, nowhere, backup=url, **options) == 2
    assert_same_bits(model.state_dict(), state)


def test_restore_takes_the_default_backup_only_if_the_shards_lack_the_model(own, server, url):
    train(own, 2)
    back_up(own, url)
    train(own, 4, seed=1)

    def restored():
        return trainer_hooks.restore(Job().model, own.address, label="latest", progress=False)

    assert restored() == 4
    wipe(server)
    assert restored() == 2
