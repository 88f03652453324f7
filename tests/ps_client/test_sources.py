"""One suite for the one reader: a fleet and a backup must give the same answers."""

from contextlib import ExitStack

import numpy as np
import pytest

from ps_client import Client, IdRange, StateField, TableSchema
from ps_client.backup.archive import Archive
from ps_client.backup.source import BackupSource
from ps_client.backup.writer import Job, back_up
from ps_client.sources.fleet import FleetSource, open_fleet
from ps_client.sources.loader import load
from ps_core.batch import RowBatch
from tests.support.servers import wait_until

IDS = np.arange(-50, 50)
ROWS = np.arange(800, dtype=np.float32).reshape(100, 8)
SUMS = {(0, 2): ROWS[:, 0] + 1, (2, 8): ROWS[:, 0] + 5}
"""Row-wise Adagrad's state, for each column slice."""


def unmetered(*_):
    return lambda _: None


@pytest.fixture(params=["live", "snapshot", "backup"])
def source(request, shared_fleet, model_name, tmp_path):
    with ExitStack() as stack:
        client = stack.enter_context(Client(shared_fleet[0].address, model_name))
        with client.writer() as writer:
            writer.declare(TableSchema("t", 8, state=(StateField("sum", per_row=True),)))
            for (start, stop), sums in SUMS.items():
                writer.put("t", IDS, ROWS[:, start:stop], 7, column=start, state={"sum": sums})
        if request.param == "live":
            yield stack.enter_context(open_fleet(client))
            return
        client.create_snapshot("s")
        if request.param == "snapshot":
            yield stack.enter_context(open_fleet(client, label="latest"))
            return
        back_up(Job(client, Archive(str(tmp_path))), unmetered)
        yield BackupSource.open(str(tmp_path))


def test_a_source_gives_the_rows_of_a_range_in_order(source):
    got = RowBatch.concat(list(source.rows("t", IdRange(0, 20, modulus=4, remainder=1))))
    assert got.ids.tolist() == [1, 5, 9, 13, 17]
    assert np.array_equal(got.rows, ROWS[got.ids + 50])
    assert (source.count("t"), source.progress.step) == (100, 7)


def test_a_source_names_the_ids_that_it_lacks(source):
    got = source.without_state().get("t", np.array([3, 49, 50]))
    assert (got.ids.tolist(), got.deleted.tolist(), got.state) == ([3, 49], [50], {})


def test_state_kept_per_row_is_averaged_over_the_slices_that_are_read(source):
    whole, second = (RowBatch.concat(list(source.rows("t", columns=c))) for c in (None, (2, 8)))
    assert np.array_equal(whole.state["sum"], ROWS[:, 0] + 4)
    assert np.array_equal(second.state["sum"], SUMS[2, 8])


def test_loading_a_source_keeps_the_state_of_each_slice(source, client):
    load(source, client, unmetered, takeover=False)
    for columns, sums in SUMS.items():
        got = client.get("t", IDS, columns=columns, state=True)
        assert np.array_equal(got.state["sum"], sums)
        assert np.array_equal(got.rows, ROWS[:, slice(*columns)])


def test_a_snapshot_gives_its_changes_since_another(client):
    client.create_table("t", 8)
    with client.writer() as writer:
        writer.put("t", IDS, ROWS, 1)
        old = FleetSource.of(client, writer.cut(1).result(60).name)
        writer.put("t", [4], -ROWS[:1], 2)
        writer.delete("t", [9], 2)
        new = FleetSource.of(client, writer.cut(2).result(60).name)
    changes = RowBatch.concat(list(new.changes("t", old.cursor)))
    assert (changes.ids.tolist(), changes.deleted.tolist()) == ([4], [9])


def test_an_open_snapshot_outlasts_those_taken_after_it(start_server):
    with Client(start_server("--lease-seconds", 1).address) as client, client.writer() as writer:
        client.create_table("t", 8)
        steps = iter(range(1, 10_000))

        def cut():
            writer.put("t", IDS, ROWS, step := next(steps))
            return writer.cut(step, keep=1).result(60).name

        def has_expired(name):
            cut()
            return name not in [each.name for each in client.snapshots()]

        with open_fleet(client, held := cut()) as source:
            client.get("t", IDS, snapshot=(read_later := cut()))  # which leases it once
            wait_until(lambda: has_expired(read_later))
            assert source.count("t") == 100
        wait_until(lambda: has_expired(held))
