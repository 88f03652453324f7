"""A data directory that format 1 wrote, killed with rows in RocksDB and newer ones in the log."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from ps_client import Client, errors
from tests.support.servers import ServerProcess
from tests.support.tables import as_dict, contents, put_once

SAMPLE = Path(__file__).parents[1] / "fixtures" / "format1" / "server"


def rows_of(ids, offset):
    return as_dict(
        ids, np.float32([[i % 100 + offset + column for column in range(4)] for i in ids])
    )


@pytest.fixture
def client(tmp_path, started):
    started.append(ServerProcess(shutil.copytree(SAMPLE, tmp_path / "data")))
    with Client(started[0].start().address, "sample") as client:
        yield client


def test_its_rows_state_and_fences_are_whole(client):
    assert contents(client, "plain") == rows_of([-(2**63), 5], 0) | rows_of([-1, 2**63 - 1], 50)
    sliced = client.get("sliced", [1001, 1002], by_raw_id=True, state=True)
    assert as_dict(sliced.ids, sliced.rows.astype(np.float32)) == rows_of([1, 2], 0)
    assert sliced.steps.tolist() == [3, 3] and sliced.state["moment"].tolist() == [0.5, 0.5]
    assert (client.progress().run, client.progress().step) == ("second", 9)
    with pytest.raises(errors.FencedError):
        put_once(client, "plain", [0], np.zeros((1, 4), np.float32), run="first")


def test_its_snapshot_can_be_read_and_rolled_back_to(client):
    expected = rows_of([-(2**63), -1, 0, 5], 0)
    assert contents(client, "plain", snapshot="early") == expected
    assert client.rollback("early").progress.step == 3
    assert contents(client, "plain") == expected
