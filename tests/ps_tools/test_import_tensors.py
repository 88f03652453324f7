"""Sharded safetensors, the folders of models, and .npy files."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from ps_core import limits
from tests.support.importing import (
    IDS,
    MATRIX,
    NUMBERED,
    ROWS,
    imported,
    parquet,
    refusal,
    rows_by_id,
)
from tests.support.inspecting import Inspector, fill, stored

INDEX = "model.safetensors.index.json"
SHARDS = {
    "model-00001-of-00002.safetensors": {"user.weight": MATRIX, "top.weight": -MATRIX},
    "model-00002-of-00002.safetensors": {"top.bias": MATRIX[0], "user.weight:ids": np.uint16(IDS)},
}


@pytest.fixture
def sharded(tmp_path):
    for name, tensors in SHARDS.items():
        save_file(tensors, tmp_path / name)
    weight_map = {key: name for name, tensors in SHARDS.items() for key in tensors}
    index = {"metadata": {"total_size": 116}, "weight_map": weight_map}
    (tmp_path / INDEX).write_text(json.dumps(index), "utf-8-sig")
    return tmp_path


@pytest.mark.parametrize("given", ["folder", "index", "folder without its index"])
def test_shards_are_one_state_dict(client, sharded, given):
    if given == "folder without its index":
        (sharded / INDEX).unlink()
    Inspector(client).text("import", sharded / INDEX if given == "index" else sharded)
    kinds = {"user": "embedding", "top.weight": "parameter", "top.bias": "parameter"}
    assert {table.name: table.kind for table in client.tables()} == kinds
    assert rows_by_id(client, "user") == ROWS
    assert stored(client, "top.weight").rows.tolist() == (-MATRIX).tolist()


def test_the_index_says_which_files_count(client, sharded):
    save_file({"user.weight": MATRIX + 1}, sharded / "consolidated.safetensors")
    result = Inspector(client).run("import", sharded)
    assert "left out 'consolidated.safetensors'" in result.stderr
    assert rows_by_id(client, "user") == ROWS
    (sharded / "ema.safetensors.index.json").touch()
    assert "several indexes" in refusal(client, sharded)
    for index in sharded.glob("*.json"):
        index.unlink()
    assert "both hold tensor 'user.weight'" in refusal(client, sharded)


@pytest.mark.parametrize(
    ("place", "said"),
    [
        ("model-00003-of-00003.safetensors", "is missing"),
        ("model-00001-of-00002.safetensors", "which lacks it"),
        ("../model.safetensors", "outside its folder"),
        (None, "not an index"),
    ],
)
def test_an_index_that_its_shards_do_not_bear_out_is_refused(client, sharded, place, said):
    (sharded / INDEX).write_text(json.dumps({"weight_map": {"item.weight": place}}))
    assert said in refusal(client, sharded)


def test_of_a_models_folder_only_its_weights_are_read(client, tmp_path):
    (folder := tmp_path / "model" / "checkpoint-500").mkdir(parents=True)
    save_file({"t.weight": MATRIX + 1}, folder / "model.safetensors")
    save_file({"t.weight": MATRIX}, tmp_path / "blob")
    (folder.parent / "model.safetensors").symlink_to(tmp_path / "blob")  # as a hub's cache does
    (folder.parent / "config.json").write_text("{}")
    parquet(folder.parent / "eval.parquet", {"loss": [0.5]})
    result = Inspector(client).run("import", folder.parent)
    assert "'checkpoint-500/model.safetensors', 'eval.parquet'" in result.stderr
    assert rows_by_id(client, "t") == NUMBERED


def test_a_tied_weight_is_stored_under_each_of_its_keys(client, tmp_path):
    import torch
    from safetensors.torch import save_model

    model = torch.nn.ModuleDict({"table": torch.nn.Embedding(4, 3), "head": torch.nn.Linear(3, 4)})
    model["head"].weight = model["table"].weight
    save_model(model, str(tmp_path / "m.safetensors"), {"note": "no key"})
    Inspector(client).text("import", tmp_path / "m.safetensors")
    found = {
        t.state_key: t.to_tensor(stored(client, t.name).rows).tolist() for t in client.tables()
    }
    assert found == {key: value.tolist() for key, value in model.state_dict().items()}
    assert [table.name for table in client.tables() if table.kind == "embedding"] == ["table"]


def test_float64_is_converted_on_request_and_an_odd_tensor_can_be_left_out(client, tmp_path):
    ids = np.uint64([2**64 - 1, 0, 1, 2])
    tensors = {"t": MATRIX.astype(float), "t:ids": ids, "seed": np.uint32([1])}
    save_file(tensors, path := tmp_path / "m.safetensors")
    assert "--dtype float32" in refusal(client, path)
    assert "name the tables" in refusal(client, path, "--dtype", "float32")
    expected = dict(zip([-1, 0, 1, 2], MATRIX.tolist(), strict=True))
    assert imported(client, path, "t", "--dtype", "float32") == expected


@pytest.mark.parametrize(
    "matrix", [MATRIX, np.asfortranarray(MATRIX), MATRIX.astype(">f4"), MATRIX.astype("f2")]
)
def test_a_row_of_a_npy_matrix_has_its_number_for_an_id(client, tmp_path, monkeypatch, matrix):
    monkeypatch.setattr(limits, "BATCH_BYTES", 90)
    np.save(tmp_path / "item.npy", matrix)
    assert imported(client, tmp_path / "item.npy") == NUMBERED
    assert (client.table("item").num_rows, client.table("item").dtype) == (4, matrix.dtype.name)


@pytest.mark.parametrize("ids", [np.int32(IDS), np.array(IDS, str), np.float64(IDS)[:, None]])
def test_the_ids_of_a_npy_matrix_may_be_in_a_second_file(client, tmp_path, monkeypatch, ids):
    monkeypatch.setattr(limits, "BATCH_BYTES", 90)
    np.save(path := tmp_path / "item.npy", MATRIX.astype(float))
    options = ["--dtype", "float32", "--ids-file", tmp_path / "ids.npy"]
    np.save(tmp_path / "ids.npy", ids[:3])
    assert "each of the 4 rows" in refusal(client, path, *options)
    np.save(tmp_path / "ids.npy", ids)
    assert imported(client, path, *options) == ROWS


def test_a_npy_matrix_grows_the_table_that_it_replaces_and_keeps_its_key(client, tmp_path):
    fill(client, "ebc.t", range(2), dim=3, num_rows=2, state_key="ebc.bags.t.weight")
    np.save(tmp_path / "m.npy", MATRIX)
    assert imported(client, tmp_path / "m.npy", "--name", "ebc.t", "--replace") == NUMBERED
    assert client.table("ebc.t").state_key == "ebc.bags.t.weight"


def test_a_npy_file_that_is_no_whole_matrix_is_refused_and_never_unpickled(client, tmp_path):
    path = tmp_path / "m.npy"
    for array, said in [(MATRIX[0], "shape (3,)"), (np.array({1: [2.0]}), "Python objects")]:
        np.save(path, array)
        assert said in refusal(client, path)
    np.save(path, MATRIX)
    path.write_bytes(path.read_bytes()[:-1])
    assert "cut short" in refusal(client, path)
