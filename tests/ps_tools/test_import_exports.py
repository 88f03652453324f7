"""Our own files: those of release 0.1.0, and those that another program has changed since."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from ps_client import StateField, TableSchema
from tests.support.importing import IDS, MATRIX, ROWS, VECTORS, imported, parquet, rows_by_id
from tests.support.inspecting import ADAGRAD, Inspector, contents, fill, stored

RELEASED = Path(__file__).parents[1] / "fixtures" / "format1" / "exports"
SCHEMA = TableSchema("t", 3, num_rows=4, state_key="m.t.weight", state=ADAGRAD, raw_ids=True)
BARE = replace(SCHEMA, state=(), raw_ids=False)


@pytest.mark.parametrize("name", ["all.safetensors", "all"])
def test_an_export_of_the_first_release_is_imported_whole(client, name):
    result = Inspector(client).run("import", RELEASED / name)
    assert (result.exit_code, result.stderr) == (0, "")
    state = (StateField("sum"), StateField("mean", per_row=True))
    assert [table.schema for table in client.tables()] == [
        TableSchema(
            "ebc.user", 2, "bfloat16", 3, state_key="ebc.user.weight", state=state, raw_ids=True
        ),
        TableSchema("gaps", 1, num_rows=9),
        TableSchema("hashed", 3, "float16"),
        TableSchema(
            "top.bias", 2, "float64", 2, kind="parameter", shape=(3,), state_key="top.bias"
        ),
    ]
    assert [rows_by_id(client, table.name) for table in client.tables()] == [
        {0: [0, 0.25], 1: [0.5, 0.75], 2: [1, 1.25]},
        {2: [0], 8: [0.25]},
        {-(2**63): [0, 0.25, 0.5], 2**63 - 1: [0.75, 1, 1.25]},
        {0: [0.1, 0.2], 1: [0.3, 0]},
    ]
    user = stored(client, "ebc.user")
    assert (user.steps.tolist(), user.raw_ids.tolist()) == ([5, 6, 7], [-9, 2**63 - 1, 40])
    assert user.state["sum"].tolist() == [[1, 1.25], [1.5, 1.75], [2, 2.25]]
    assert user.state["mean"].tolist() == [1, 2, 3]
    assert (client.progress().step, client.progress().settled) == (7, True)


def export(client, path, dtype="float32"):
    """Of a table that is then dropped."""
    options = {"state_key": SCHEMA.state_key, "state": ADAGRAD, "raw_ids": True}
    batch = fill(client, "t", range(4), 3, dtype, num_rows=4, step=6, **options)
    Inspector(client).text("export", path, "--state")
    client.drop_table("t")
    return batch


@pytest.mark.parametrize(
    ("columns", "changes"),
    [
        ({"id": range(4), "values": VECTORS}, {}),
        ({"id": range(3), "values": [[0.1]] * 3}, {"dim": 1}),
        ({"item_id": range(4), "emb": VECTORS}, {}),
        ({"id": range(5), "values": [[0.1] * 3] * 5}, {"num_rows": 5}),
        ({"id": [0, 1, 2, -5], "values": VECTORS}, {"num_rows": None}),
    ],
)
def test_the_columns_outrank_the_metadata_that_came_along(client, tmp_path, columns, changes):
    export(client, path := tmp_path / "e.parquet")
    parquet(path, columns, pq.read_schema(path).metadata)
    result = Inspector(client).run("import", path, "--dtype", "float32")
    assert "differs from its export" in result.stderr
    assert client.table("t").schema == replace(BARE, **changes)
    ids, values = pq.read_table(path).to_pydict().values()
    assert rows_by_id(client, "t") == dict(zip(ids, np.float32(values).tolist(), strict=True))


def test_state_of_another_width_is_ignored_and_bfloat16_must_be_borne_out(client, tmp_path):
    batch = export(client, path := tmp_path / "e.parquet", "bfloat16")
    values = np.float32([[1, 2], [3, 4], [5, 6], [7, 0.1]])
    pq.write_table(pq.read_table(path).set_column(2, "values", pa.array(list(values))), path)
    assert Inspector(client).json("import", path)["tables"][0]["ignored"] == ["state:sum"]
    assert client.table("t").schema == replace(SCHEMA, dim=2, state=ADAGRAD[1:])
    expected = replace(batch, rows=values, state={"momentum": batch.state["momentum"]})
    assert contents(stored(client, "t")) == contents(expected)


def test_an_export_that_was_partitioned_is_still_one_table(client, tmp_path):
    batch = export(client, path := tmp_path / "e.parquet", "bfloat16")
    pq.write_to_dataset(pq.read_table(path), tmp_path / "parts", ["step"])
    Inspector(client).text("import", tmp_path / "parts")
    assert client.table("t").schema == replace(SCHEMA, dtype="bfloat16")
    assert contents(stored(client, "t")) == contents(batch)


def saved_again(path, change):
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    save_file(change(load_file(path)), path, metadata)
    return path


def test_safetensors_that_were_edited_are_not_taken_for_damaged(client, tmp_path):
    batch = export(client, path := tmp_path / "e.safetensors")
    imported(client, saved_again(path, lambda tensors: tensors | {"m.t.weight": MATRIX}))
    assert client.table("t").schema == SCHEMA
    assert contents(stored(client, "t")) == contents(replace(batch, rows=MATRIX))


@pytest.mark.parametrize(
    ("tensors", "changes"),
    [
        ({"m.t.weight": MATRIX.astype("f2")}, {"dtype": "float16"}),
        ({"m.t.weight": MATRIX[:2, :2].copy()}, {"dim": 2, "num_rows": 2}),
        ({"m.t.weight": MATRIX[:3], "m.t.weight:steps": np.arange(4)}, {"num_rows": 3}),
        ({"other.weight": MATRIX}, {"name": "other", "state_key": "other.weight"}),
    ],
)
def test_the_tensors_outrank_the_metadata_that_came_along(client, tmp_path, tensors, changes):
    export(client, path := tmp_path / "e.safetensors")
    rows = imported(client, saved_again(path, lambda _: tensors))
    assert rows == dict(enumerate(next(iter(tensors.values())).tolist()))
    assert [table.schema for table in client.tables()] == [replace(BARE, **changes)]


def test_ids_that_were_added_to_safetensors_lift_the_bound(client, tmp_path):
    export(client, path := tmp_path / "e.safetensors")
    added = {"m.t.weight": MATRIX, "m.t.weight:ids": np.int32(IDS)}
    assert imported(client, saved_again(path, lambda tensors: tensors | added)) == ROWS
    assert client.table("t").schema == replace(SCHEMA, num_rows=None)
