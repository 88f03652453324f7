import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import save_file

from ps_client import Client, errors
from tests.support.importing import MATRIX, VECTORS, parquet, refusal, rows_by_id
from tests.support.inspecting import Inspector, contents, fill, stored
from tests.support.servers import wait_until

FLOATS = pa.list_(pa.float32())


def test_a_state_dict_from_another_program_becomes_tables(client, tmp_path):
    tensors = {
        "ebc.user.weight": MATRIX,
        "top.weight": MATRIX.T.copy(),
        "top.bias": np.arange(5000, dtype=np.float32),
        "mlp.weight": MATRIX.astype(np.float16),
        "count": np.array(7),
        "nothing": np.empty((0, 2), np.int32),
    }
    save_file(tensors, tmp_path / "checkpoint.bin")
    dense = ["import", tmp_path / "checkpoint.bin", "--dense"]
    assert "matches no key" in Inspector(client).error(*dense, "mlp")
    Inspector(client).text(*dense, "mlp.*")
    assert {table.name: table.kind for table in client.tables()} == {
        "ebc.user": "embedding",
        **dict.fromkeys(["top.weight", "top.bias", "mlp.weight"], "parameter"),
        **dict.fromkeys(["count", "nothing"], "buffer"),
    }
    for table in client.tables():
        found = table.to_tensor(stored(client, table.name).rows)
        np.testing.assert_array_equal(found, tensors[table.state_key], strict=True)


def test_a_foreign_tensor_goes_into_the_table_that_has_its_key(client, tmp_path):
    fill(client, "mlp.weight", range(4), 3, num_rows=4, kind="parameter", state_key="mlp.weight")
    save_file({"mlp.weight": MATRIX, "other": MATRIX}, tmp_path / "m.safetensors")
    Inspector(client).text("import", tmp_path / "m.safetensors", "mlp.weight", "--replace")
    assert [(table.name, table.kind) for table in client.tables()] == [("mlp.weight", "parameter")]
    assert stored(client, "mlp.weight").rows.tolist() == MATRIX.tolist()


def test_a_folder_of_parts_from_another_program_is_one_table(any_client, tmp_path):
    folder = tmp_path / "ebc.item"
    folder.mkdir()
    parts = [([], []), ([9, -3], [[1.0, 2.0], [3.0, 4.0]]), ([9], [[5.0, 6.5]])]
    names = ["part-0.snappy.parquet", "part-1", "part-2.PARQUET"]
    for name, (ids, rows) in zip(names, parts, strict=True):
        columns = {
            "item": pa.array(ids, pa.int32()),
            "title": pa.array(["x"] * len(ids), pa.string()),
            "vector": pa.array(rows, pa.large_list(pa.float64())),
        }
        pq.write_table(pa.table(columns), folder / name)
    (folder / "_SUCCESS").touch()
    (folder / "notes.txt").write_text("not a part")
    assert "--dtype float32" in Inspector(any_client).error("import", folder)
    Inspector(any_client).text("import", folder, "--dtype", "float32")
    assert rows_by_id(any_client, "ebc.item") == {-3: [3, 4], 9: [5, 6.5]}


def test_a_folder_is_refused_if_some_of_its_rows_cannot_be_taken(client, tmp_path):
    pq.write_table(pa.table({"id": [1], "values": [[1.0]]}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"id": [2], "values": [["x"]]}), tmp_path / "b.parquet")
    arguments = ["import", tmp_path, "--dtype", "float32"]
    assert "b.parquet' has the wrong type" in Inspector(client).error(*arguments)
    (tmp_path / "old").mkdir()
    (tmp_path / "b.parquet").rename(tmp_path / "old" / "b.parquet")
    assert "the folder 'old'" in Inspector(client).error(*arguments)
    assert client.tables() == []


def test_columns_and_the_name_can_be_chosen(client, tmp_path):
    lists = {"a": pa.array([[1.0]], FLOATS), "b": pa.array([[2.0]], FLOATS)}
    pq.write_table(pa.table({"x": [1], "y": [2], **lists}), path := tmp_path / "f.parquet")
    inspect = Inspector(client)
    assert "--id-column" in inspect.error("import", path)
    assert "--values-column" in inspect.error("import", path, "--id-column", "y")
    inspect.text("import", path, "--id-column", "y", "--values-column", "b", "--name", "t")
    assert rows_by_id(client, "t") == {2: [2]}


@pytest.mark.parametrize(
    ("last_id", "last_row", "cause"),
    [
        (2, [1.0], "row 2 of"),
        (2, None, "has nothing"),
        (2, [1.0, None], "has a null"),
        (None, [1.0, 2.0], "column 'id'"),
        (2, [1.0, np.nan], "--allow-non-finite"),
        (10, [1.0, 2.0], "id 10 is outside"),
    ],
)
def test_a_flaw_in_the_last_row_leaves_the_server_untouched(
    client, tmp_path, last_id, last_row, cause
):
    before = fill(client, "t", range(5), dim=2, num_rows=5)
    table = client.table("t")
    rows = pa.array([[0.0, 0.0], [1.0, 1.0], last_row], FLOATS)
    pq.write_table(pa.table({"id": [0, 1, last_id], "values": rows}), tmp_path / "t.parquet", 2)
    assert cause in Inspector(client).error("import", tmp_path / "t.parquet", "--replace")
    assert client.table("t") == table and contents(stored(client, "t")) == contents(before)


def test_non_finite_rows_can_be_allowed(client, tmp_path):
    save_file({"t": np.array([[np.inf]], np.float32)}, tmp_path / "m.safetensors")
    Inspector(client).text("import", tmp_path / "m.safetensors", "--allow-non-finite")
    assert rows_by_id(client, "t") == {0: [np.inf]}


@pytest.mark.parametrize("suffix", ["safetensors", "parquet"])
def test_a_damaged_export_is_refused_before_anything_is_created(client, tmp_path, suffix):
    fill(client, "t", range(500), dim=32, num_rows=500)
    Inspector(client).text("export", path := tmp_path / f"m.{suffix}")
    client.drop_table("t")
    whole = path.read_bytes()
    middle = len(whole) // 2
    flipped = whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]
    for data in (flipped, whole[:middle], b"", b"id,values\n1,2\n"):
        path.write_bytes(data)
        assert path.name in Inspector(client).error("import", path)
    assert "no file" in Inspector(client).error("import", tmp_path / "absent")
    assert client.tables() == []


@pytest.mark.parametrize(
    ("manifest", "cause"),
    [
        ({"format": 2}, "newer format 2"),
        ({"format": 1}, "damaged"),
        ([], "damaged"),
    ],
)
def test_metadata_that_cannot_be_trusted_is_refused(client, tmp_path, manifest, cause):
    metadata = {"raw_embedding_streaming": json.dumps(manifest)}
    save_file({"t.weight": MATRIX}, tmp_path / "m.safetensors", metadata)
    assert cause in Inspector(client).error("import", tmp_path / "m.safetensors")


def test_replacing_needs_the_flag_and_removes_the_rows_that_the_file_lacks(any_client, tmp_path):
    kept = fill(any_client, "t", range(10))
    inspect, path = Inspector(any_client), tmp_path / "t.parquet"
    inspect.text("export", path)
    fill(any_client, "t", range(5, 90), seed=1)
    assert "--replace" in inspect.error("import", path)
    inspect.text("import", path, "--replace")
    assert contents(stored(any_client, "t")) == contents(kept)
    fill(any_client, "narrow", [1], dim=2)
    assert "drop it first" in inspect.error("import", path, "--name", "narrow", "--replace")


def test_a_live_trainer_keeps_its_table_unless_it_is_taken_over(shared_server, client, tmp_path):
    kept = fill(client, "t", [1])
    inspect, path = Inspector(client), tmp_path / "t.parquet"
    inspect.text("export", path)
    with Client(shared_server.address, client.model) as other:
        trainer = other.writer("trainer")
        trainer.put("t", [2], [[0.0] * 4])
        trainer.flush()
        impatient = ["import", path, "--replace", "--timeout", 0.5]
        wait_until(lambda: "belongs to run 'trainer'" in inspect.run(*impatient).stderr)
        assert stored(client, "t").ids.tolist() == [1, 2]
        inspect.text("import", path, "--replace", "--takeover")
        with pytest.raises(errors.FencedError):
            trainer.close()
    assert contents(stored(client, "t")) == contents(kept)


def test_the_summary_names_the_columns_and_counts_only_the_rows_kept(any_client, tmp_path):
    fill(any_client, "t", range(50), dim=3)
    for part, ids in enumerate([[1, 2, 3, 4], [4, 5, 6, 7], [9, 8, 9, 1]]):
        columns = {"id": ids, "emb": VECTORS, "label": [0] * 4, "step": [9 - part] * 4}
        parquet(tmp_path / "t" / f"{part}.parquet", columns)
    inspect = Inspector(any_client)
    report = inspect.json("import", tmp_path / "t", "--replace")
    counts = {"read": 12, "rows": 9, "repeated": 3}
    origin = {"ids": "id", "values": ["emb"], "ignored": ["label"], "keys": None}
    assert report["tables"] == [{"name": "t", "kind": "embedding", **counts, **origin}]
    assert report["rows"] == len(rows := rows_by_id(any_client, "t")) == 9
    assert [rows[1], rows[4], rows[9]] == MATRIX[[3, 0, 2]].tolist()
    result = inspect.run("import", tmp_path / "t", "--replace")
    assert "t embedding 12 9 3 id emb label Imported 9 rows" in " ".join(result.stdout.split())
    assert "3 rows gave way" in result.stderr


def test_a_repeat_between_two_ascending_parts_is_counted(client, tmp_path):
    for first in (0, 3):
        parquet(tmp_path / f"{first}.parquet", {"id": np.arange(4) + first, "emb": VECTORS})
    assert Inspector(client).json("import", tmp_path)["tables"][0]["repeated"] == 1


@pytest.mark.parametrize(
    ("name", "data", "said"),
    [
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git-lfs"),
        ("pytorch_model.bin", b"PK\3\4", "cut short"),
        ("vectors.csv", b"<html>Not found</html>", "begins with b'<html>"),
        ("vectors.zst", b"\x28\xb5\x2f\xfd", "unpack it"),
        ("t.parquet", b"", "it is empty"),
        ("config.json", b"{}", "not an index"),
    ],
)
def test_a_file_of_another_format_is_told_for_what_it_is(client, tmp_path, name, data, said):
    (tmp_path / name).write_bytes(data)
    assert said in refusal(client, tmp_path / name)
    assert name in refusal(client, tmp_path)


def test_a_second_path_and_an_option_of_another_format_are_refused(client, tmp_path):
    a, b = (parquet(tmp_path / name, {"id": range(4), "emb": VECTORS}) for name in "ab")
    assert "give their folder" in refusal(client, a, b)
    assert "--dense is not for Parquet" in refusal(client, a, "--dense", "*")
    assert "leave one option out" in refusal(client, a, "--row-numbers", "--id-column", "id")
