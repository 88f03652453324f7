"""What a start makes of a log that is not as it was left."""

import shutil
from unittest import mock

import numpy as np
import pytest

from ps_core.batch import RowBatch
from ps_core.errors import CorruptionError
from ps_core.schema import TableSchema
from ps_server.engine import log
from ps_server.state import tables
from ps_server.state.commit import Commit
from ps_server.state.edits import RowEdits
from tests.support.engines import opened

STEPS, WRITTEN_BACK = 20, 8


def last_step(folder, **options):
    with opened(folder, **options) as engine:
        space = engine.live.catalog.model("m").find("t").rows
        return space.layout.fields(engine.live.lookup(space, np.array([0])))["row"][0, 0]


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """A directory as kill -9 leaves it: five segments of four steps, the first two written back."""
    folder = tmp_path_factory.mktemp("log")
    with opened(folder / "live") as engine:
        apply = engine.committer.apply
        apply(lambda catalog: tables.create(catalog, "m", TableSchema("t", 8500))).result()
        for step in range(1, STEPS + 1):
            edits = RowEdits(engine.live.lookup)
            batch = RowBatch(np.array([0]), np.full((1, 8500), step, np.float32), np.array([step]))
            edits.put(engine.live.catalog.model("m").find("t"), batch, 1)
            apply(lambda _, edits=edits: Commit(blocks=edits.blocks)).result()
            if step == WRITTEN_BACK:
                engine.committer.write_back_all()
        return shutil.copytree(folder / "live", folder / "killed")


@pytest.fixture
def folder(killed, tmp_path):
    return shutil.copytree(killed, tmp_path / "data")


def segment(folder, index):
    return sorted(folder.glob("log/*.log"))[index]


def rewrite(path, change):
    path.write_bytes(change(path.read_bytes()))


DAMAGE = {
    "zeroed header": lambda path: rewrite(path, lambda data: bytes(4096) + data[4096:]),
    "flipped byte": lambda path: rewrite(path, lambda data: data[:99] + b"?" + data[100:]),
    "cut in a record": lambda path: rewrite(path, lambda data: data[:1000]),
    "cut between records": lambda path: rewrite(path, lambda data: data[: len(data) // 4]),
    "emptied": lambda path: path.write_bytes(b""),
    "missing": lambda path: path.unlink(),
}


@pytest.mark.parametrize(
    ("damage", "index"),
    [*((damage, 3) for damage in DAMAGE), ("zeroed header", 4), ("flipped byte", 0)],
)
def test_damage_before_the_end_names_the_file_and_touches_nothing(folder, damage, index):
    def listing():
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    DAMAGE[damage](path := segment(folder, index))
    before = listing()
    with pytest.raises(CorruptionError, match=f"{path.name}.*--discard-damaged-log"):
        last_step(folder)
    assert listing() == before
    kept = 4 * index + (damage == "cut between records") if index else STEPS
    assert last_step(folder, discard_damaged_log=True) == last_step(folder) == kept


def test_a_log_that_begins_too_late_is_never_accepted(folder):
    for _ in range(3):
        segment(folder, 0).unlink()
    with pytest.raises(CorruptionError, match="restore the whole data directory"):
        last_step(folder, discard_damaged_log=True)


@pytest.mark.parametrize(
    ("change", "step"),
    [(lambda data: data[:-1], STEPS - 1), (lambda data: data + bytes(5000), STEPS)],
    ids=["cut short", "zeros"],
)
def test_the_end_of_the_log_may_be_torn(folder, change, step):
    rewrite(segment(folder, -1), change)
    assert last_step(folder) == last_step(folder) == step


def test_after_the_machine_went_down_a_log_that_was_not_synced_ends_at_its_first_hole(folder):
    (folder / "unsynced").write_text("an earlier boot\n")
    DAMAGE["emptied"](segment(folder, 3))
    assert last_step(folder) == 12
    assert not (folder / "unsynced").exists()


@pytest.mark.parametrize("damage", ["zeroed header", "cut between records", "emptied", "missing"])
def test_what_a_sync_leaves_out_is_not_needed_after_a_power_cut(folder, damage):
    with opened(folder) as engine, mock.patch.object(log, "sync_path") as sync_path:
        engine.log.sync_all()
        synced = {call.args[0].name for call in sync_path.call_args_list}
    left_out = [path for path in folder.glob("log/*.log") if path.name not in synced]
    assert len(left_out) == WRITTEN_BACK // 4
    for path in left_out:
        DAMAGE[damage](path)
    (folder / "unsynced").write_text("an earlier boot\n")
    assert last_step(folder) == STEPS
