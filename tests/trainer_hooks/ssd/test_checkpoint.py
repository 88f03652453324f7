import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

from ps_core.errors import ConflictError, CorruptionError, InvalidInputError, NotFoundError
from tests.support.ssd import EDGE_IDS, contents, touch, train
from trainer_hooks import EmbeddingKVDB, SSDTable, load_tables, save_tables

TABLES = SSDTable("a", 4, 20, admit_after=2, expire_steps=12), SSDTable("b", 8, 20)
OPTIONS = {"optimizer": "rowwise_adagrad", "expire_every": 5}
FORMAT_1 = Path(__file__).parents[2] / "fixtures" / "format1"


@pytest.fixture
def saved(open_bags, tmp_path):
    bags = open_bags(*TABLES, **OPTIONS)
    train(bags, range(15))
    assert save_tables(bags, tmp_path / "saved") == 15
    return bags


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_training_resumes_bit_for_bit_with_ages_and_sightings(
    open_bags, tmp_path, monkeypatch, precision
):
    monkeypatch.setattr("ps_core.limits.BATCH_BYTES", 100)  # many pages, and several files
    options = OPTIONS | {"weights_precision": precision, "stochastic_rounding": False}
    first, second = open_bags(*TABLES, **options), open_bags(*TABLES, name="second", **options)
    train(first, range(15))
    save_tables(first, tmp_path / "saved")
    train(second, range(100, 130))
    assert load_tables(second, tmp_path / "saved") == second.step == 15
    assert contents(second) == contents(first)
    for bags in (first, second):
        train(bags, range(15, 40))
    assert contents(second) == contents(first)


def test_a_checkpoint_mends_a_crashed_directory(saved, open_bags, tmp_path):
    rows = contents(saved)
    train(saved, range(15, 30))
    shutil.copytree(tmp_path / "kvdb", tmp_path / "crashed")
    with open_bags(*TABLES, name="crashed", **OPTIONS) as crashed:
        load_tables(crashed, tmp_path / "saved")
    assert contents(open_bags(*TABLES, name="crashed", **OPTIONS)) == rows


def test_a_checkpoint_is_plain_safetensors(saved, tmp_path):
    tensors = safetensors.numpy.load_file(tmp_path / "saved" / "ssd-0-1-0.safetensors")
    got = saved.get("b", tensors["ids"])
    assert len(tensors["ids"]) == saved.count("b")
    assert np.array_equal(tensors["row"], got.rows)
    assert np.array_equal(tensors["state.sum"], got.state["sum"])


def test_a_checkpoint_is_never_overwritten(saved, tmp_path):
    with pytest.raises(ConflictError, match="already"):
        save_tables(saved, tmp_path / "saved")


@pytest.mark.parametrize(
    ("name", "change", "error"),
    [
        ("ssd-tables.json", None, NotFoundError),
        ("ssd-tables.json", lambda data: data[:-9], CorruptionError),
        ("ssd-tables.json", lambda data: data.replace(b'at": 1', b'at": 2'), ConflictError),
        ("ssd-tables.json", lambda data: data.replace(b'"b"', b'"c"'), NotFoundError),
        ("ssd-tables.json", lambda data: data.replace(b'"dim": 8', b'"dim": 4'), ConflictError),
        ("ssd-0-1-0.safetensors", None, CorruptionError),
        ("ssd-0-1-0.safetensors", lambda data: data[:-1] + bytes([data[-1] ^ 1]), CorruptionError),
    ],
)
def test_a_bad_checkpoint_is_refused_before_any_table_is_touched(
    saved, tmp_path, name, change, error
):
    path = tmp_path / "saved" / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    train(saved, range(15, 20))
    before = contents(saved)
    with pytest.raises(error):
        load_tables(saved, tmp_path / "saved")
    assert contents(saved) == before


def test_an_interrupted_load_leaves_tables_that_refuse_to_train(saved, tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(safetensors.numpy, "load", interrupt)
    with pytest.raises(KeyboardInterrupt):
        load_tables(saved, tmp_path / "saved")
    with pytest.raises(CorruptionError, match="part of a checkpoint"):
        train(saved, [0])


def test_one_shard_is_not_saved_as_the_table(open_bags, tmp_path):
    with pytest.raises(InvalidInputError, match="not the whole table"):
        save_tables(open_bags(*TABLES, shard=(0, 2)), tmp_path / "saved")
    with pytest.raises(InvalidInputError, match="no SSD-backed tables"):
        save_tables(torch.nn.Linear(1, 1), tmp_path / "saved")


# The files of format 1 were made by such a module, in two steps: on EDGE_IDS * 2, then on [5, 77].
OLD_TABLE = SSDTable("user", 4, 8, admit_after=2, max_rows=7)
OLD_OPTIONS = {"optimizer": "rowwise_adagrad", "learning_rate": 0.5, "eps": 0.0}


@pytest.mark.parametrize("kind", ["kvdb", "checkpoint"])
def test_format_1_still_opens(open_bags, tmp_path, kind):
    shutil.copytree(FORMAT_1 / kind, tmp_path / kind)
    bags = open_bags(OLD_TABLE, **OLD_OPTIONS)
    if kind == "checkpoint":
        load_tables(bags, tmp_path / kind)
    got = bags.get("user", EDGE_IDS)
    trained_twice = np.array(EDGE_IDS) == 5
    moved = 0.5 + 0.5 / np.sqrt(5) * trained_twice[:, None]
    assert (bags.step, bags.count("user")) == (2, 7)
    assert np.allclose(got.rows, OLD_TABLE.initial_rows(np.array(EDGE_IDS)) - moved, atol=1e-6)
    assert got.state["sum"].tolist() == (4 + trained_twice).tolist()
    touch(bags, [77])  # its first sighting was kept
    assert bags.expire() == 1  # and so were the ages
    assert list(contents(bags)["user"]) == sorted({*EDGE_IDS, 77} - {0})


def test_a_kvdb_opens_a_modules_directory_and_the_module_sees_its_edits(open_bags, tmp_path):
    table = SSDTable("user", 4, 8, max_rows=2)
    with open_bags(table) as bags:
        touch(bags, [1, 2])
        rows = bags.get("user", [1, 2]).rows
    with EmbeddingKVDB(tmp_path / "kvdb", ["user"], table_dims=4) as db:
        assert np.array_equal(db.get([1, 2], table="user").rows, rows)
        db.set([2, 3], rows, table="user", step=5)
    bags = open_bags(table)
    assert (bags.count("user"), bags.expire()) == (3, 1)
    assert np.array_equal(bags.get("user", [2, 3]).rows, rows)
