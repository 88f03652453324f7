"""How often `restore` and `resume` have the shards read a row, with and without a backup."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch

import trainer_hooks
from ps_client import TableSchema, errors
from ps_client.sources.fleet import FleetSource
from ps_client.writer.repair import Repair
from tests.support.inspecting import Inspector
from tests.support.state_dicts import assert_same_bits, assert_server_has, copy_of
from tests.support.tables import DictSource, random_rows

pytestmark = pytest.mark.slow

ROWS = 20_000


def build(seed):
    torch.manual_seed(seed)
    return torch.nn.ModuleDict({"t": torch.nn.Embedding(ROWS, 64), "head": torch.nn.Linear(5, 3)})


def to(client):
    return {"address": client.address, "model_name": client.model}


def rows_read(client):
    tables = (table for shard in client.stats() for table in shard["tables"])
    return sum(t["rows_read"] for t in tables if t["name"] == "t")


def restored(client, **options):
    """A fresh model's state after `restore`, and how many of the table's rows the shards sent."""
    before, model = rows_read(client), build(seed=9)
    trainer_hooks.restore(model, **to(client), progress=False, **options)
    return model.state_dict(), rows_read(client) - before


@pytest.fixture
def url(tmp_path):
    return str(tmp_path / "backup")


def train_past_a_backup(client, url, changed=100):
    """Gives the state at the snapshots "old", "saved" and "new", which differ in `changed` rows."""
    model, states = build(seed=0), {}
    with trainer_hooks.resume(model, **to(client)) as stream:
        for name in ("old", "saved", "new"):
            with torch.no_grad():
                model["t"].weight[:: ROWS // changed] += 1
            stream.end_step()
            stream.async_snapshot(name).result(60)
            states[name] = copy_of(model.state_dict())
            if name == "saved":
                Inspector(client).json("backup", url)
    return states


def test_the_shards_send_only_what_differs_from_the_backup(any_client, url):
    states = train_past_a_backup(any_client, url)
    for snapshot, differing in {"old": 100, "saved": 0, "new": 100, None: 100}.items():
        state, sent = restored(any_client, snapshot=snapshot, backup=url)
        assert_same_bits(state, states[snapshot or "new"])
        assert sent == differing


def test_resume_reads_the_backup_too(client, url):
    states, model = train_past_a_backup(client, url), build(seed=9)
    before = rows_read(client)
    with trainer_hooks.resume(model, **to(client), backup=url) as stream:
        assert stream.step == 3
        assert rows_read(client) - before == 100
    assert_same_bits(model.state_dict(), states["new"])


def test_a_backup_that_is_far_behind_is_passed_over(client, url):
    states = train_past_a_backup(client, url, changed=ROWS // 2)
    state, sent = restored(client, backup=url)
    assert_same_bits(state, states["new"])
    assert sent == ROWS


def test_the_shards_stand_in_for_a_damaged_backup(client, url):
    states = train_past_a_backup(client, url)
    part = max(Path(url).rglob("*.parquet"), key=lambda path: path.stat().st_size)
    part.write_bytes(part.read_bytes()[:-9])
    assert_same_bits(restored(client, backup=url)[0], states["new"])


def test_a_backup_does_not_undo_a_rollback(client, url):
    states = train_past_a_backup(client, url)
    client.rollback("old")
    assert_same_bits(restored(client, backup=url)[0], states["old"])


def test_a_backup_does_not_revive_a_deleted_row(client, url):
    train_past_a_backup(client, url)
    with client.writer() as writer:
        writer.delete("t", [7])
    with pytest.raises(errors.NotFoundError, match=f"1 of the {ROWS} rows.*Nothing was restored"):
        restored(client, backup=url)


def test_a_trainers_tables_need_no_counting(any_client, url):
    train_past_a_backup(any_client, url)
    for snapshot in (None, "old"):
        full = FleetSource.of(any_client, snapshot).full_tables
        assert full >= {"t", "head.weight", "head.bias"}


@pytest.mark.parametrize("gap", ["no full send", "not finite"])
def test_rows_that_never_came_are_missed_before_the_model_is_touched(any_client, gap):
    model = build(seed=0)
    if gap == "not finite":
        model["t"].weight.data[5] = np.nan
    options = to(any_client) | {"full_send": gap != "no full send"}
    with suppress(errors.NonFiniteError), trainer_hooks.attach(model, **options) as stream:
        stream.flush()
    with pytest.raises(errors.NotFoundError, match="Nothing was restored"):
        restored(any_client, accept_unsettled=True)


def test_a_trainers_table_that_creates_rows_as_it_uses_them_is_counted(client):
    source = DictSource()
    source.schema = TableSchema("t", 4, num_rows=100, state_key="t.weight")
    source.set([3, 4], random_rows(2))
    with client.writer(whole_model=True) as writer:
        writer.track(source)
    assert FleetSource.of(client).count("t") == 2


def test_resuming_the_live_model_compares_no_row(client, monkeypatch):
    model = build(seed=0)
    with trainer_hooks.resume(model, **to(client)) as stream:
        model["t"].weight.data[3] += 1
        stream.end_step()
    compared, begin = [], Repair.__init__

    def spy(self, source, since, *rest):
        compared.extend([source.schema.name] * (since is None))
        begin(self, source, since, *rest)

    monkeypatch.setattr(Repair, "__init__", spy)
    with trainer_hooks.resume(again := build(seed=9), **to(client)) as stream:
        again["t"].weight.data[4] += 1
        stream.end_step()
    assert compared in ([], ["trainer_state"])
    assert_server_has(client, again.state_dict())
    assert torch.equal(again["t"].weight[3], model["t"].weight[3])
