"""CSV, TSV and word vectors, as people and programs write them."""

import gzip

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ps_core import key_tables
from ps_core.errors import InvalidInputError
from ps_tools.formats.hints import Hints
from ps_tools.formats.paths import open_path
from tests.support.importing import imported, refusal

ROWS = {13: [0.5, -1.25, 3], 10: [0, 1.125, 0.0625], 17: [1e-3, 2, -0.75]}
CLEAN = "id,e0,e1,e2\n13,0.5,-1.25,3\n10,0,1.125,0.0625\n17,1e-3,2,-0.75\n"
EXPECTED = {id_: np.float32(row).tolist() for id_, row in ROWS.items()}
NUMBERED = dict(enumerate(EXPECTED.values()))
VALUES = [" ".join(map(str, row)) for row in ROWS.values()]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("text") / "t.txt"


def read(path, text, **hints):
    """The rows by id and the keys in order, without a server."""
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    table = open_path(str(path), Hints(**hints)).found["t"]
    rows = {
        i: r for b in table.batches() for i, r in zip(b.ids.tolist(), b.rows.tolist(), strict=True)
    }
    batches = table.keys
    return rows, batches and [key for _, keys in batches() for key in keys]


FORMS = "header title padded blank commas quotes spaces crlf bom gzip trailing upper index"


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(",;\t| "), st.sets(st.sampled_from(FORMS.split())))
def test_every_form_gives_the_rows_of_the_clean_file(path, delimiter, form):
    table = [line.split(",") for line in CLEAN.splitlines()][("header" not in form) :]
    if "commas" in form:
        table = [[cell.replace(".", ",") for cell in row] for row in table]
    if {"index", "header"} <= form and delimiter != " ":
        table = [[str(number - 1) if number else "", *row] for number, row in enumerate(table)]
    quoted = delimiter != " " and ("quotes" in form or ("commas" in form and delimiter == ","))
    cell = '"{}"' if quoted else " {} " if "spaces" in form else "{}"
    lines = [
        delimiter.join(map(cell.format, row)) + delimiter * ("trailing" in form) for row in table
    ]
    if "title" in form:
        lines[:0] = ["Größen, as of Q3 (for the team)" + delimiter * 3 * ("padded" in form), ""]
    if "blank" in form:
        lines = [each for line in lines for each in ("", line, delimiter * 3)]
    text = ("\r\n" if "crlf" in form else "\n").join(lines)
    data = (text.upper() if "upper" in form else text).encode(
        "utf-8-sig" if "bom" in form else "utf-8"
    )
    assert read(path, gzip.compress(data) if "gzip" in form else data) == (EXPECTED, None)


@pytest.mark.parametrize("count_line", ["", "6 3\n"], ids=["GloVe", "fastText"])
def test_each_word_is_a_key_whatever_its_characters(path, count_line):
    words = ['"', "हु", ",", "\N{NO-BREAK SPACE}", ". . .", "1990"]
    text = count_line + "".join(f"{word} {VALUES[n % 3]} \n" for n, word in enumerate(words))
    assert read(path, text) == ({n: NUMBERED[n % 3] for n in range(6)}, words)


def test_the_integers_of_a_graphs_vectors_are_ids(path):
    text = "3 3\n" + "".join(f"{id_} {row}\n" for id_, row in zip(ROWS, VALUES, strict=True))
    assert read(path, text) == (EXPECTED, None)


@pytest.mark.parametrize(
    "spelling",
    [
        lambda row: f'"{row}"',
        lambda row: f'"{np.array(row)}"',
        lambda row: " ".join(map(str, row)),
        lambda row: '"' + ",".join(map(str, row)) + '"',
        lambda row: '"' + " ".join(map(str, row)).replace(".", ",") + '"',
    ],
    ids=["list", "numpy", "spaces", "commas", "decimal commas"],
)
def test_a_vector_may_be_in_one_cell(path, spelling):
    text = "item_id,embedding\n" + "".join(f"{i},{spelling(row)}\n" for i, row in ROWS.items())
    assert read(path, text) == (EXPECTED, None)


@pytest.mark.parametrize("header", ["", "id e0 e1 e2"])
def test_numpy_writes_its_ids_as_floats(path, header):
    np.savetxt(path, [[id_, *row] for id_, row in ROWS.items()], header=header)
    assert read(path, path.read_text()) == (EXPECTED, None)


@pytest.mark.parametrize("cell", ["-1,234.5", "\N{MINUS SIGN}1.234,5", "-1\N{NO-BREAK SPACE}234,5"])
def test_thousands_are_read_where_the_marks_leave_no_doubt(path, cell):
    assert read(path, f"id;e0;e1\n1;{cell};2\n") == ({1: [-1234.5, 2]}, None)


def test_ids_with_spaces_between_their_thousands_are_not_taken_for_values(path):
    text = "7\t0,5\t1,5\n1\N{NO-BREAK SPACE}000\t2,5\t3,5\n"
    assert read(path, text) == ({7: [0.5, 1.5], 1000: [2.5, 3.5]}, None)


def test_a_bare_matrix_has_row_numbers(path):
    assert read(path, "\n".join(VALUES)) == (NUMBERED, None)


def test_pandas_numbers_the_columns_in_its_header(path):
    text = ",0,1,2\n" + "".join(
        f"{i},{','.join(map(str, map(float, r)))}\n" for i, r in ROWS.items()
    )
    assert read(path, text) == (EXPECTED, None)


def test_keys_without_ids_are_hashed(path):
    names = ["Äpfel, red", 'a "b"', "c"]
    text = 'name,e0,e1,e2\n"Äpfel, red",0.5,-1.25,3\n"a ""b""",0,1.125,0.0625\nc,1e-3,2,-0.75\n'
    ids = key_tables.hashes([name.encode() for name in names]).tolist()
    assert read(path, text, key_column="Name") == (
        dict(zip(ids, EXPECTED.values(), strict=True)),
        names,
    )


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (CLEAN + "5,1,2\n", "line 5 .* has 3 cells"),
        (CLEAN + "5,1,2,3,4\n", "line 5 .* has 5 cells"),
        (CLEAN.replace("13,0.5,", "13,"), "line 2 .* has 3 cells"),
        (CLEAN.replace("0.5,-1.25,3", ",,"), "line 2 .* has nothing in column 'e0'"),
        (CLEAN + "\n5,1,N/A,3\n", "line 6 .* has 'N/A', where numbers belong, in column 'e1'"),
        (CLEAN + '5,1,"1,234",3\n', "line 5 .* thousands or decimals"),
        (CLEAN + "1.000,1,2,3\n", "line 5 .* may set off thousands"),
        (CLEAN + "1.23457E+15,1,2,3\n", "line 5 .* not an integer"),
        (CLEAN + "Total,1,2,3\n", "line 5 .* 'Total'"),
        (CLEAN + '5,"1,2,3\n6,1,2,3\n', "line 5 "),
        (CLEAN + "5,1e99,2,3\n", "too large for float32"),
        (CLEAN.replace("e2\n", "e2\n-,-,-,-\n"), "line 2 .* '-'"),
        (CLEAN.replace("e2", "e1"), "names 'e1' more than once"),
        ('id;e0;e1\n1;"1,500";"2,250"\n', "line 2 .* thousands or decimals"),
        ("1,7,0.5,0.25\n2,9,0.75,1.5\n", "column 2 may or may not hold values"),
        ("3 2\na 0.5 1.5\nb 0.5 2.5\n", "declares 3 rows and has 2"),
        ("a 0.5 1.5\nb 0.5 2.5\nc 0.5 2.5 3.5\n", "line 3 .* has 4 cells"),
        ("a 0.5 1.5\nb 0.5 2.5\na 1.5 2.5\n", "key 'a' names two rows .* ids 0 and 2"),
    ],
)
def test_an_error_names_the_line_and_the_cause(path, text, said):
    with pytest.raises(InvalidInputError, match=said):
        read(path, text)


def test_a_flaw_far_below_the_first_rows_leaves_the_server_as_it_was(client, path):
    path.write_text("id,e0,e1\n" + "".join(f"{n},0.5,0\n" for n in range(999)) + "999,0.5,x\n")
    assert "line 1001 of" in refusal(client, path)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_must_be_named(client, path, encoding):
    path.write_text("Größen\n" + CLEAN, encoding)
    assert "--encoding" in refusal(client, path)
    assert "is no encoding" in refusal(client, path, "--encoding", "windows")
    assert imported(client, path, "--encoding", encoding) == EXPECTED
