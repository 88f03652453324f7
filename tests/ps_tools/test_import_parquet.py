"""The forms in which other programs write vectors, and folders of them, as Parquet."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ps_core import limits
from tests.support.importing import IDS, MATRIX, ROWS, VECTORS, imported, parquet, refusal
from tests.support.inspecting import Inspector, fill, stored

SPARK_VECTOR = pa.struct(
    {
        "type": pa.int8(),
        "size": pa.int32(),
        "indices": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }
)


def wide(names):
    return dict(zip(names, MATRIX.T, strict=True))


def dense(*values):
    return {"type": 1, "values": values}


def sparse(size, indices, values):
    return {"type": 0, "size": size, "indices": indices, "values": values}


@pytest.mark.parametrize(
    "columns",
    [
        {"emb": pa.FixedShapeTensorArray.from_numpy_ndarray(MATRIX)},
        {"emb": pa.FixedShapeTensorArray.from_numpy_ndarray(MATRIX.reshape(4, 1, 3))},
        {"emb": pa.array(list(MATRIX.astype(np.float16)))},
        {"emb.v2": VECTORS, "tokens": [[1], [], [2, 3], None], "tags": [["a"]] * 4},
        {"Values": VECTORS, "other": pa.array(list(-MATRIX))},
        {**wide(["0", "1", "2"]), "score": MATRIX[:, 0]},
        {**wide(["Dim 1", "dim 2 ", "dim 3"]), "tag1": IDS, "tag2": IDS},
    ],
    ids=lambda columns: next(iter(columns)),
)
def test_the_values_are_found_in_each_ordinary_form(client, tmp_path, columns):
    assert imported(client, parquet(tmp_path / "t.parquet", {"id": IDS, **columns})) == ROWS


def test_spark_vectors_may_be_dense_and_sparse_in_one_column(client, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "BATCH_BYTES", 100)
    vectors = [sparse(3, [2], [7]), dense(1, 2, 3), sparse(3, [], []), sparse(3, [0, 1], [4, 5])]
    path = parquet(tmp_path / "t.parquet", {"id": IDS, "v": pa.array(vectors, SPARK_VECTOR)})
    assert "--dtype float32" in refusal(client, path)
    expected = {13: [0, 0, 7], 10: [1, 2, 3], 17: [0, 0, 0], 11: [4, 5, 0]}
    assert imported(client, path, "--dtype", "float32") == expected


@pytest.mark.parametrize(
    "last",
    [sparse(3, [3], [1]), sparse(3, [0, 1], [1]), sparse(4, [0], [1]), dense(1, None, 3), None],
)
def test_a_flawed_spark_vector_is_named(client, tmp_path, last):
    vectors = pa.array([dense(1, 2, 3), last], SPARK_VECTOR)
    path = parquet(tmp_path / "t.parquet", {"id": [1, 2], "v": vectors})
    assert "row 1 of" in refusal(client, path, "--dtype", "float32")


@pytest.mark.parametrize("options", [[], ["--values-column", "e*"]])
def test_a_column_for_each_dimension_is_ordered_by_its_number(client, tmp_path, options):
    columns = dict(sorted((f"e{n}", np.float32([n])) for n in range(12)))
    path = parquet(tmp_path / "t.parquet", {"id": [5], **columns})
    assert imported(client, path, *options) == {5: list(range(12))}


@pytest.mark.parametrize(
    ("columns", "said", "cure"),
    [
        (wide("xyz"), "does not make plain", "x, y,z"),
        (wide(["a0", "a1", "a3"]), "without number 2", "a*"),
        ({**wide(["a0", "a1", "a2"]), **wide(["b0", "b1", "b2"])}, "does not make plain", "b?"),
        ({**wide(["a0", "a1", "a2"]), "genres": [[1]] * 4}, "does not make plain", "a*"),
        ({"c0": IDS, **wide(["c1", "c2", "c3"])}, "which may be ids", "c[1-3]"),
    ],
)
def test_values_that_are_in_doubt_must_be_named(client, tmp_path, columns, said, cure):
    path = parquet(tmp_path / "t.parquet", {"id": IDS, **columns})
    assert said in refusal(client, path)
    assert "like 'q*'" in refusal(client, path, "--values-column", "q*")
    assert imported(client, path, "--values-column", cure) == ROWS


@pytest.mark.parametrize("options", [[], ["--values-column", "e*"]])
@pytest.mark.parametrize("name", ["e0", "e2"])
def test_a_dimension_that_is_text_is_never_passed_over(client, tmp_path, name, options):
    columns = {"id": IDS, "email": ["a"] * 4, **wide(["e0", "e1", "e2"]), name: ["#N/A"] * 4}
    line = refusal(client, parquet(tmp_path / "t.parquet", columns), *options)
    assert f"column {name!r}" in line and "wrong type string" in line


@pytest.mark.parametrize(
    "columns",
    [
        {"item": pa.array(IDS), "emb": VECTORS},
        {"item_id": np.float64(IDS), "title": list("abcd"), **wide(["e0", "e1", "e2"])},
        {"item": [str(id_) for id_ in IDS], **wide(["e0", "e1", "e2"])},
        pytest.param(
            {"id": pa.array([str(id_) for id_ in IDS], pa.string_view()), "emb": VECTORS},
            marks=pytest.mark.skipif(
                pa.cpp_version_info.major < 21, reason="this Arrow cannot write string views"
            ),
        ),
    ],
    ids=["nulls", "pandas", "text", "views"],
)
def test_empty_rows_are_passed_over_and_counted(client, tmp_path, monkeypatch, columns):
    def spaced(column):
        cells = column.to_pylist()
        blank = {str: " ", float: np.nan}.get(type(cells[0]))
        return pa.array([None, *cells[:2], blank, None, *cells[2:], blank], column.type)

    monkeypatch.setattr(limits, "BATCH_BYTES", 50)
    table = pa.table(columns)
    path = parquet(tmp_path / "t.parquet", {name: spaced(table[name]) for name in columns})
    assert "row 0 of" in refusal(client, path, "--row-numbers")
    assert imported(client, path) == ROWS
    done = Inspector(client).run("import", path, "--replace")
    assert done.stderr.count("neither id nor values: 4") == 1


def test_a_row_that_is_half_empty_is_refused_by_its_place_in_the_file(client, tmp_path):
    path = tmp_path / "t.parquet"
    for ids, vectors, cause in (
        ([None, 1, 2], [None, [1.0], None], "row 2 of"),
        ([None, 1, None], [None, [1.0], [2.0]], "row 2 of"),
        ([None, None], [None, None], "has nothing in column 'emb'"),
    ):
        parquet(path, {"id": pa.array(ids, pa.int64()), "emb": pa.array(vectors, VECTORS.type)})
        assert cause in refusal(client, path)


def test_parts_must_agree_in_their_columns_and_types(client, tmp_path):
    columns = {"id": IDS, **wide(["e0", "e1", "e2"])}
    parquet(tmp_path / "a.parquet", columns)
    parquet(tmp_path / "b.parquet", {**columns, "e3": MATRIX[:, 0]})
    assert "b.parquet' has 4 values" in refusal(client, tmp_path)
    parquet(tmp_path / "b.parquet", {**columns, "e2": MATRIX[:, 2].astype(float)})
    assert "pass --dtype" in refusal(client, tmp_path)
    assert imported(client, tmp_path, "--dtype", "float32") == ROWS


def test_a_conversion_is_offered_for_an_existing_table_and_never_overflows(client, tmp_path):
    fill(client, "t", [1], dim=3, dtype="float16")
    path = parquet(tmp_path / "t.parquet", {"id": IDS, "emb": VECTORS})
    assert "--dtype float16" in refusal(client, path, "--replace")
    assert imported(client, path, "--replace", "--dtype", "float16") == ROWS
    parquet(path, {"id": [1], "emb": [[1.0, 1e6, 2.0]]})
    assert "too large for float16" in refusal(client, path, "--replace", "--dtype", "float16")


def test_of_hive_partitions_the_last_by_value_wins(client, tmp_path):
    columns = {"item": [1, 1, 2, 3], "emb": VECTORS, "day": [10, 9, 9, 2], "site": ["a/b"] * 4}
    pq.write_to_dataset(pa.table(columns), tmp_path / "t", ["site", "day"])
    parquet(tmp_path / "t" / "_temporary" / "0.parquet", {"item": [4], "emb": VECTORS[:1]})
    (tmp_path / "t" / "logs").mkdir()
    assert imported(client, tmp_path / "t") == {1: [0, 1, 2], 2: [6, 7, 8], 3: [9, 10, 11]}


def test_the_keys_of_partitions_are_columns(client, tmp_path):
    columns = {"id": IDS, "emb": VECTORS, "step": [5, 5, 6, 7], "count": range(4)}
    pq.write_to_dataset(pa.table(columns), tmp_path / "t", ["step", "id"])
    assert imported(client, tmp_path / "t") == ROWS
    assert stored(client, "t").steps.tolist() == [5, 7, 5, 6]


def test_partitions_of_large_numbers_that_the_files_also_store_are_ordered(client, tmp_path):
    for hour, value in ((10**10, 2.0), (9 * 10**9, 1.0)):
        columns = {"id": [1], "emb": [np.float32([value])], "hour": [hour]}
        parquet(tmp_path / "t" / f"hour={hour}" / "0.parquet", columns)
    assert imported(client, tmp_path / "t") == {1: [2]}


@pytest.mark.parametrize("step", [-1, None, np.uint64(2**63)])
def test_a_step_is_no_id(client, tmp_path, step):
    steps = pa.array([step], pa.uint64() if step and step > 0 else pa.int64())
    path = parquet(tmp_path / "t.parquet", {"id": [1], "emb": VECTORS[:1], "step": steps})
    assert "rename the column" in refusal(client, path)


def test_a_file_that_gives_fewer_rows_than_it_declares_is_refused(client, tmp_path):
    path = parquet(tmp_path / "t.parquet", {"id": IDS, "emb": VECTORS}, use_dictionary=False)
    data = bytearray(path.read_bytes())
    for column in range(2):  # Thrift's code for the type of a page: from data to index
        data[pq.read_metadata(path).row_group(0).column(column).data_page_offset + 1] = 2
    path.write_bytes(data)
    assert "gives 0 of its 4 rows" in refusal(client, path)
