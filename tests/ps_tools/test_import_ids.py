"""Which column of a Parquet table is taken for the ids, and what its cells mean."""

import json
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from ps_tools.formats.columns.cells import Cells
from tests.support.importing import IDS, MATRIX, NUMBERED, ROWS, VECTORS, imported, parquet, refusal

TEXT = [str(each) for each in IDS]
LABELS, COUNTS, WORDS = [0, 1, 0, 1], [3, 2, 0, 1], ["a", "b", "c", "d"]
UNNAMED = "__index_level_0__"


def pandas_index(*levels):
    """The part of pandas's metadata that describes the index."""
    return {"pandas": json.dumps({"index_columns": levels})}


def range_index(name, start, stop, step=1):
    return pandas_index({"kind": "range", "name": name, "start": start, "stop": stop, "step": step})


@pytest.mark.parametrize(
    ("columns", "metadata"),
    [
        ({"id": TEXT, "label": LABELS, "count": COUNTS}, None),
        ({" ID ": IDS, "shop_id": COUNTS}, None),
        ({"item": IDS, "genre": ["a", "a", "b", "b"], "step": COUNTS}, None),
        ({"item": TEXT}, None),
        ({"movieId": IDS, "title": WORDS, "label": LABELS}, None),
        ({"item_id": TEXT, UNNAMED: COUNTS}, pandas_index(UNNAMED)),
        ({"item": IDS, "count": COUNTS}, pandas_index("item")),
        ({"item": IDS}, range_index(None, 0, 4)),
        ({"item_id": IDS}, range_index("row", 0, 4)),
        ({UNNAMED: IDS}, pandas_index(UNNAMED)),
    ],
)
def test_ids_are_found_where_no_other_column_could_hold_them(client, tmp_path, columns, metadata):
    path = parquet(tmp_path / "t.parquet", {"emb": VECTORS, **columns}, metadata)
    assert imported(client, path) == ROWS


@pytest.mark.parametrize(
    ("others", "metadata"),
    [
        ({"count": COUNTS}, None),
        ({"label": LABELS}, None),
        ({"shop_id": LABELS}, None),
        ({"shop_id": COUNTS, "brand_id": COUNTS}, None),
        ({UNNAMED: COUNTS}, pandas_index(UNNAMED)),
        ({}, range_index("row", 0, 4)),
    ],
)
@pytest.mark.parametrize("ids", [IDS, TEXT], ids=["integers", "text"])
def test_in_doubt_no_other_column_is_taken(client, tmp_path, ids, others, metadata):
    path = parquet(tmp_path / "t.parquet", {"emb": VECTORS, "sku": ids, **others}, metadata)
    assert "--id-column" in refusal(client, path)
    assert imported(client, path, "--id-column", "sku") == ROWS


@pytest.mark.parametrize("others", [{}, {"label": LABELS}, {"word": WORDS, "count": COUNTS}])
def test_rows_without_ids_are_numbered_only_when_asked(client, tmp_path, others):
    path = parquet(tmp_path / "t.parquet", {"emb": VECTORS, **others}, row_group_size=3)
    assert "--row-numbers" in refusal(client, path)
    assert imported(client, path, "--row-numbers") == NUMBERED
    assert client.table("t").num_rows == 4
    parquet(tmp_path / "u.parquet", {"emb": VECTORS})
    assert "no sure order" in refusal(client, tmp_path, "--row-numbers")


@pytest.mark.parametrize(
    ("name", "span", "others"),
    [
        ("item", (20, 12, -2), {"count": COUNTS}),
        ("item", (0, 4), {"label": LABELS, "title": WORDS}),
        (None, (7, 11), {}),
        (None, (0, 4), {}),
    ],
)
def test_an_index_that_pandas_kept_as_a_range_gives_the_ids(client, tmp_path, name, span, others):
    path = parquet(tmp_path / "t.parquet", {"emb": VECTORS, **others}, range_index(name, *span))
    assert imported(client, path) == dict(zip(range(*span), MATRIX.tolist(), strict=True))


def test_the_ranges_of_parts_are_ids_unless_they_start_afresh_or_are_stale(client, tmp_path):
    def write(*second):
        parquet(tmp_path / "a.parquet", {"emb": VECTORS[:2]}, range_index(second[0], 0, 2))
        parquet(tmp_path / "b.parquet", {"emb": VECTORS[2:]}, range_index(*second))

    write(None, 0, 2)
    assert "--id-column" in refusal(client, tmp_path)
    write("item", 0, 4)
    assert "reset_index()" in refusal(client, tmp_path)
    write(None, 2, 4)
    assert imported(client, tmp_path) == NUMBERED


@pytest.mark.parametrize(
    "ids",
    [
        pa.array(IDS, pa.uint8()),
        pa.array(IDS, pa.float32()),
        pa.array([" 13", "+10 ", "0X11", "011.0"], pa.large_string()),
        pa.array(TEXT).dictionary_encode(),
        pa.array(TEXT, pa.binary()),
        pa.array(map(Decimal, IDS), pa.decimal128(38, 10)),
    ],
    ids=lambda ids: str(ids.type),
)
def test_ids_may_have_any_type_that_holds_them_exactly(client, tmp_path, ids):
    assert imported(client, parquet(tmp_path / "t.parquet", {"id": ids, "emb": VECTORS})) == ROWS


@example([0, 0, 18_446_744_071_553_946_661])  # which Arrow does not rescale rightly
@given(st.lists(st.integers(-(2**63), 2**64 - 1), min_size=2))
def test_an_id_of_either_sign_means_its_bits_in_every_type(ids):
    unsigned = [each % 2**64 for each in ids]
    for column in (
        pa.array(unsigned, pa.uint64()),
        pa.array(map(str, ids)),
        pa.array(map(hex, unsigned)),
        pa.array(map(Decimal, ids), pa.decimal128(20, 0)),
        pa.array(map(Decimal, ids), pa.decimal256(76, 38)),
    ):
        found = Cells({"id": column[1:]}, "t.parquet", 0).ids("id")
        assert found.dtype == np.int64 and found.view(np.uint64).tolist() == unsigned[1:]


@pytest.mark.parametrize(
    ("first", "last", "said"),
    [
        ("1", "B00X{0}", "'B00X{0}', which is not an integer"),
        ("1", "1e5", "not an integer"),
        ("1", "", "not an integer"),
        (b"1", b"\xff", "not an integer"),
        ("1", str(2**64), "over 64 bits"),
        (Decimal(1), Decimal(-(2**63) - 1), "over 64 bits"),
        (Decimal(1), Decimal("2.5"), "2.5, which is not an integer"),
        (1.0, np.nan, "nan, which is not an integer"),
        (1.0, 2.0**53, "may have lost"),
    ],
)
def test_a_cell_that_is_no_id_is_named_and_no_other_column_stands_in(
    client, tmp_path, first, last, said
):
    columns = {"id": [first] * 3 + [last], "emb": VECTORS, "count": COUNTS}
    line = refusal(client, parquet(tmp_path / "t.parquet", columns))
    assert "row 3 of" in line and said in line
