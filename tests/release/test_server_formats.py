"""A data directory of each format, killed with rows in RocksDB and newer ones in the log."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ps_client import Client, errors, events
from tests.support.engines import opened
from tests.support.servers import ServerProcess
from tests.support.tables import Mirror, as_dict, contents, put_once

FIXTURES = Path(__file__).parents[1] / "fixtures"

DIE_AT_EACH_CHANGE = """
import itertools, os, pathlib, shutil, signal, sys
from tests.support.engines import opened

def start(folder, changes):
    def hook(event, arguments):
        changing = event in ("os.rename", "os.mkdir", "os.remove", "os.truncate") or (
            event == "open" and str(arguments[0]).startswith(str(folder))
        )
        if changing and not next(changes):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
    with opened(folder):
        os._exit(0)

for count in itertools.count():
    folder = shutil.copytree(sys.argv[1], pathlib.Path(sys.argv[2], str(count)))
    if not os.fork():
        start(folder, itertools.count(count, -1))
    if os.waitstatus_to_exitcode(os.wait()[1]) != -signal.SIGKILL:
        break
"""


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


def test_a_migration_that_is_killed_at_any_change_loses_nothing(tmp_path):
    sample = FIXTURES / "format1" / "server"
    subprocess.run([sys.executable, "-c", DIE_AT_EACH_CHANGE, sample, tmp_path], check=True)
    expected, formats = rows_of([-(2**63), 5], 0) | rows_of([-1, 2**63 - 1], 50), set()
    for folder in tmp_path.iterdir():
        formats.add(json.loads((folder / "store.json").read_bytes())["format"])
        with opened(folder) as engine:
            space = engine.live.catalog.model("sample").find("plain").rows
            _, page = engine.live.page(space, -(2**63), 2**63 - 1, 100)
        assert as_dict(page.ids, space.layout.fields(page.records)["row"]) == expected
    assert formats == {1, 2}


@pytest.mark.parametrize("sample", ["format2"])
def test_format_2_has_its_rows_labels_and_changed_ids(client):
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
