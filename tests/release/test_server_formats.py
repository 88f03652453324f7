"""A data directory of each format, killed with rows in RocksDB and newer ones in the log."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from ps_client import Client, errors, events
from tests.support.servers import ServerProcess
from tests.support.tables import Mirror, as_dict, contents, put_once

FIXTURES = Path(__file__).parents[1] / "fixtures"


def rows_of(ids, offset):
    return as_dict(
        ids, np.float32([[i % 100 + offset + column for column in range(4)] for i in ids])
    )


@pytest.fixture
def client(tmp_path, started, sample):
    started.append(ServerProcess(shutil.copytree(FIXTURES / sample / "server", tmp_path / "data")))
    with Client(started[0].start().address, "sample") as client:
        yield client


@pytest.mark.parametrize("sample", ["format1"])
def test_format_1_has_its_rows_state_fences_and_snapshot(client):
    assert contents(client, "plain") == rows_of([-(2**63), 5], 0) | rows_of([-1, 2**63 - 1], 50)
    sliced = client.get("sliced", [1001, 1002], by_raw_id=True, state=True)
    assert as_dict(sliced.ids, sliced.rows.astype(np.float32)) == rows_of([1, 2], 0)
    assert sliced.steps.tolist() == [3, 3] and sliced.state["moment"].tolist() == [0.5, 0.5]
    assert (client.progress().run, client.progress().step) == ("second", 9)
    with pytest.raises(errors.FencedError):
        put_once(client, "plain", [0], np.zeros((1, 4), np.float32), run="first")

    expected = rows_of([-(2**63), -1, 0, 5], 0)
    assert contents(client, "plain", snapshot="early") == expected
    assert client.rollback("early").progress.step == 3
    assert contents(client, "plain") == expected


@pytest.mark.parametrize("sample", ["format2", "format3"])
def test_formats_2_and_3_have_their_rows_labels_and_changed_ids(client):
    early = rows_of(range(8), 0)
    later = rows_of([0, 1, 4, 5, 6, 7], 0) | rows_of([2], 20)
    assert contents(client, "plain") == later | rows_of([9], 50)
    assert contents(client, "plain", label="production") == early
    assert [table.name for table in client.tables()] == ["plain"]
    history = client.labels()["production"].history
    assert [promotion.snapshot for promotion in history] == ["early", "step-2-first", "early"]

    mirror, cursor = Mirror(), None
    for snapshot, step, rows in (("early", 1, early), ("step-2-first", 2, later)):
        mirror.history.clear()
        with client.subscribe(["plain"], snapshot=snapshot, cursor=cursor) as subscription:
            mirror.follow(subscription, step)
        cursor = subscription.cursor
        assert mirror.tables == {"plain": rows}
    (moved,) = (event.batch for event in mirror.seen(events.Changes))
    assert (moved.ids.tolist(), moved.deleted.tolist()) == ([2], [3])


@pytest.mark.parametrize("sample", ["format3"])
def test_format_3_has_the_slices_that_were_logged_alone(client):
    with Client(client.address, "sliced") as sliced:
        assert contents(sliced, "plain") == rows_of([1], 0)
        assert sliced.get("plain", [2], columns=(0, 2)).rows.tolist() == [[2, 3]]


@pytest.mark.parametrize("sample", ["format3"])
def test_format_3_has_each_models_history(client):
    about = [(each.name, each.parent, each.tags) for each in client.snapshots()]
    assert about == [("early", None, {}), ("step-2-first", "early", {"loss": 0.5})]
    with Client(client.address, "other") as other:
        assert contents(other, "plain") == rows_of([7], 70)
        assert {each.name: each.abandoned for each in other.snapshots()} == {
            "good": False,
            "bad": True,
        }
        (promotion,) = other.labels()["production"].history
        assert (promotion.author, promotion.message) == ("sample", "approved")
