"""Delta Lake tables, whose folders keep rows that their logs have deleted."""

import json
import string
import struct
import subprocess
import sys
import zlib
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

from ps_core import limits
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


def test_the_members_of_a_mapped_spark_vector_have_their_names_from_the_log(client, tmp_path):
    vectors = [{"type": 1, "values": row} for row in VECTORS.to_pylist()]
    mapped = {"delta.columnMapping.mode": "id"}
    write_deltalake(tmp_path, pa.table({"id": IDS, "emb": vectors}), configuration=mapped)
    assert imported(client, tmp_path, "--dtype", "float32") == ROWS


def test_a_column_that_is_newer_than_a_file_is_empty_there(client, lake):
    newer = pa.table({"id": [5], "emb": VECTORS[:1], "day": [3], "name": ["five"]})
    write_deltalake(lake, newer, mode="append", schema_mode="merge")
    assert imported(client, lake, "--key-column", "name") == ROWS | {5: ROWS[IDS[0]]}
    assert client.get(lake.name, keys=["five"]).rows.tolist() == [ROWS[IDS[0]]]


def z85(data):
    letters = string.digits + string.ascii_letters + ".-:+=^!/*?&<>()[]{}@%$#"
    words = np.frombuffer(data + bytes(-len(data) % 4), ">u4").tolist()
    return "".join(letters[word // 85**power % 85] for word in words for power in range(4, -1, -1))


def hide(folder, table, rows, storage="u"):
    """Write a table of one file, and then a deletion vector as Spark would, which is returned."""
    write_deltalake(folder, table, configuration={"delta.enableDeletionVectors": "true"})
    actions = map(json.loads, (folder / f"_delta_log/{0:020}.json").read_text().splitlines())
    (added,) = (action["add"] for action in actions if "add" in action)
    # The magic number, and then a 64-bit Roaring bitmap with one array, which holds the rows.
    start = (1681511377, 1, 0, 12346, 1, 0, len(rows) - 1, 16)
    bitmap = struct.pack(f"<IQIIIHHI{len(rows)}H", *start, *rows)
    name = UUID("d2c639aa-8816-431a-aaf6-d3fe2512ff61")
    (file := folder / "ab" / f"deletion_vector_{name}.bin").parent.mkdir()
    file.write_bytes(struct.pack(f">BI{len(bitmap)}sI", 1, len(bitmap), bitmap, zlib.crc32(bitmap)))
    place = {"u": "ab" + z85(name.bytes), "p": file.as_uri(), "i": z85(bitmap)}[storage]
    vector = {"storageType": storage, "pathOrInlineDv": place, "sizeInBytes": len(bitmap)}
    vector |= {"cardinality": len(rows)} | ({} if storage == "i" else {"offset": 1})
    commit = [
        {"remove": {"path": added["path"], "dataChange": True}},
        {"add": {**added, "deletionVector": vector}},
    ]
    (folder / f"_delta_log/{1:020}.json").write_text("\n".join(map(json.dumps, commit)))
    return file


@pytest.mark.parametrize("storage", ["u", "p", "i"])
def test_rows_that_a_deletion_vector_hides_stay_deleted(client, tmp_path, monkeypatch, storage):
    monkeypatch.setattr(limits, "BATCH_BYTES", 400)
    hidden = [0, *range(20, 70), 99]
    table = pa.table({"id": range(100), "emb": list(np.arange(200, dtype="f4").reshape(-1, 2))})
    hide(tmp_path, table, hidden, storage)
    by_the_library = pa.table(DeltaTable(tmp_path).scan()).to_pydict()
    assert sorted(by_the_library["id"]) == sorted(set(range(100)) - set(hidden))
    assert imported(client, tmp_path) == dict(zip(*by_the_library.values(), strict=True))


def test_a_damaged_deletion_vector_is_refused(client, tmp_path):
    file = hide(tmp_path, pa.table({"id": IDS, "emb": VECTORS}), [1])
    data = bytearray(file.read_bytes())
    data[-6] = 2  # which names another row
    file.write_bytes(data)
    assert "is damaged" in refusal(client, tmp_path)


PEAK = """
import re, sys
from ps_tools.formats.hints import Hints
from ps_tools.formats.paths import open_path
rows = sum(map(len, open_path(sys.argv[1], Hints(name="t")).rows("t")))
print(rows, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.slow
def test_memory_stays_flat_with_a_deletion_vector(tmp_path):
    peaks = []
    for count in (30_000, 300_000):
        values = np.random.default_rng(0).random(count * 64, np.float32)
        vectors = pa.FixedSizeListArray.from_arrays(values, 64)
        hide(tmp_path / str(count), pa.table({"id": range(count), "emb": vectors}), [1, 5])
        command = [sys.executable, "-c", PEAK, tmp_path / str(count)]
        rows, peak = map(int, subprocess.check_output(command).split())
        assert rows == count - 2
        peaks.append(peak)
    assert peaks[1] < 1.25 * peaks[0]
