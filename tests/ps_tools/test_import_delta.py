"""Delta Lake tables, whose folders keep rows that their logs have deleted."""

import json
import struct
import sys
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

from tests.support.importing import IDS, ROWS, VECTORS, imported, refusal


@pytest.fixture
def lake(tmp_path):
    path = tmp_path / "my lake"
    write_deltalake(
        path, pa.table({"id": IDS, "emb": VECTORS, "day": [1, 1, 2, 2]}), partition_by=["day"]
    )
    return path


def test_rows_that_were_deleted_stay_deleted(client, lake):
    DeltaTable(lake).delete("id = 10")
    assert imported(client, lake) == {id_: row for id_, row in ROWS.items() if id_ != 10}


def test_without_the_library_the_extra_is_named(client, lake, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    assert "raw-embedding-streaming[delta]" in refusal(client, lake)


def test_a_piece_of_the_table_is_refused(client, lake):
    for piece in (lake / "day=1", next(lake.glob("day=1/*.parquet"))):
        assert "piece of a Delta Lake table" in refusal(client, piece)


def test_a_repeated_id_is_refused_since_the_rows_have_no_order(client, lake):
    write_deltalake(lake, pa.table({"id": [17], "emb": VECTORS[:1], "day": [3]}), mode="append")
    assert "several rows with id 17" in refusal(client, lake)


def test_a_missing_file_is_named(client, lake):
    next(lake.glob("day=1/*.parquet")).unlink()
    assert "day=1" in refusal(client, lake)


def test_ids_that_partition_the_table_are_taken_from_its_log(client, tmp_path):
    write_deltalake(tmp_path, pa.table({"id": IDS, "emb": VECTORS}), partition_by=["id"])
    assert imported(client, tmp_path) == ROWS


def test_partitions_may_have_any_characters(client, tmp_path):
    table = pa.table({"id": IDS, "emb": VECTORS, "shop": ["a b", "100%", "a%20b", "ä/ö"]})
    write_deltalake(tmp_path / "50% ä", table, partition_by=["shop"])
    assert imported(client, tmp_path / "50% ä") == ROWS


def test_mapped_columns_have_their_names_from_the_log(client, tmp_path):
    mapped = {"delta.columnMapping.mode": "name"}
    write_deltalake(tmp_path, pa.table({"id": IDS, "emb": VECTORS}), configuration=mapped)
    assert "id" not in pq.read_schema(next(tmp_path.rglob("*.parquet"))).names
    assert imported(client, tmp_path) == ROWS


def test_rows_that_a_deletion_vector_hides_stay_deleted(client, tmp_path):
    enabled = {"delta.enableDeletionVectors": "true"}
    write_deltalake(tmp_path, pa.table({"id": IDS, "emb": VECTORS}), configuration=enabled)
    actions = map(json.loads, (tmp_path / f"_delta_log/{0:020}.json").read_text().splitlines())
    (added,) = (action["add"] for action in actions if "add" in action)
    # The magic number, and then a 64-bit Roaring bitmap with one array, which holds row 1.
    bitmap = struct.pack("<IQIIIHHIH", 1681511377, 1, 0, 12346, 1, 0, 0, 16, 1)
    file = tmp_path / "deleted.bin"
    file.write_bytes(struct.pack(f">BI{len(bitmap)}sI", 1, len(bitmap), bitmap, zlib.crc32(bitmap)))
    vector = {"storageType": "p", "pathOrInlineDv": file.as_uri(), "offset": 1}
    vector |= {"sizeInBytes": len(bitmap), "cardinality": 1}
    commit = [
        {"remove": {"path": added["path"], "dataChange": True}},
        {"add": {**added, "deletionVector": vector}},
    ]
    (tmp_path / f"_delta_log/{1:020}.json").write_text("\n".join(map(json.dumps, commit)))
    assert imported(client, tmp_path) == {id_: row for id_, row in ROWS.items() if id_ != IDS[1]}
