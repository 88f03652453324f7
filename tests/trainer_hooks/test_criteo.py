import gzip
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ps_core.errors import InvalidInputError
from trainer_hooks.criteo import EMPTY_ID, TABLE_ROWS, generate_clicks, read_clicks

HEADER = ["Label", *(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27))]
GOOD = "\t".join(["1", *["260"] * 13, *["68fd1e64"] * 26])
QUICK = settings(max_examples=40)


def read_all(path, batch_size=3):
    return [
        [int(label), *counts, *ids]
        for batch in read_clicks(path, batch_size)
        for label, counts, ids in zip(
            batch.labels, batch.counts.tolist(), batch.ids.T.tolist(), strict=True
        )
    ]


def by_hand(cells):
    counts = [int(cell or 0) for cell in cells[:14]]
    return counts + [int(cell, 16) if cell else EMPTY_ID for cell in cells[14:]]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("criteo") / "clicks"


examples = st.builds(
    lambda label, counts, ids: [label, *(counts * 13)[:13], *(ids * 26)[:26]],
    st.sampled_from("01"),
    st.lists(st.just("") | st.integers(-3, 2**40).map(str), min_size=1, max_size=4),
    st.lists(st.just("") | st.integers(0, 2**32 - 1).map("{:08x}".format), min_size=1, max_size=4),
)
FORMS = "header title id gzip bom crlf blank float upper quotes spaces"
forms = st.sets(st.sampled_from(FORMS.split()))


@QUICK
@given(st.lists(examples, min_size=1, max_size=7), st.sampled_from("\t,;"), forms)
def test_every_form_reads_as_the_clean_file(path, rows, delimiter, form):
    table = [list(row) for row in rows]
    if "float" in form:
        table = [[cell and cell + ".0" for cell in row[:14]] + row[14:] for row in table]
    if "id" in form:
        table = [[str(number), *row] for number, row in enumerate(table)]
    if "header" in form:
        table.insert(0, ["Id"] * ("id" in form) + HEADER)
    cell = '"{}"' if "quotes" in form else " {} " if "spaces" in form else "{}"
    lines = [delimiter.join(map(cell.format, row)) for row in table]
    if "title" in form:
        lines[:0] = ["Clicks, exported für Q3", ""]
    if "blank" in form:
        lines = [part for line in lines for part in ("", line, delimiter * 39)]
    text = ("\r\n" if "crlf" in form else "\n").join(lines)
    text = text.upper() if "upper" in form else text.lower()
    data = text.encode("utf-8-sig" if "bom" in form else "utf-8")
    path.write_bytes(gzip.compress(data) if "gzip" in form else data)
    assert read_all(path) == [by_hand(row) for row in rows]


@QUICK
@given(st.integers(0, len(GOOD)), st.integers(0, 9), st.binary(max_size=6))
def test_a_damaged_line_is_read_or_named(path, start, removed, inserted):
    line = GOOD.encode()
    damaged = line[:start] + inserted + line[start + removed :]
    path.write_bytes(b"\n".join([line, damaged, line]))
    try:
        rows = read_all(path)
    except InvalidInputError as error:
        assert any(cause in str(error) for cause in ("line 2", "line 3", "not UTF-8"))
    else:
        assert len(rows) == 3
        assert rows[0] == rows[2] == by_hand(GOOD.split("\t"))


@QUICK
@given(st.sampled_from([b"", b"\x1f\x8b", b"\xff\xfe"]), st.binary(max_size=60))
def test_other_bytes_are_refused(path, magic, data):
    path.write_bytes(magic + data)
    with pytest.raises(InvalidInputError):
        read_all(path)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("2" + GOOD[1:], "Label is '2'"),
        (GOOD.replace("260", "2.5", 1), "I1 is '2.5'"),
        (GOOD.replace("260", "1.000", 1), "I1 is '1.000'"),
        (GOOD[:-8] + "6.8E+64", "C26 is '6.8E\\+64'"),
        (GOOD[:-9], "found 39 cells"),
        ("\t".join(HEADER), "Label is 'Label'"),
    ],
)
def test_an_error_names_the_line_and_the_cause(path, line, message):
    path.write_text("\n".join([GOOD, "", GOOD, GOOD, GOOD, line, GOOD]))
    with pytest.raises(InvalidInputError, match=f"line 6: {message}"):
        read_all(path)


def test_a_header_gives_the_order_of_columns(path):
    cells = ["1", *map(str, range(13)), *map("{:x}".format, range(100, 126))]
    path.write_text(",".join([*HEADER[::-1], "note"]) + "\n" + ",".join([*cells[::-1], "x"]))
    assert read_all(path) == [by_hand(cells)]


def test_a_header_without_labels_is_refused(path):
    path.write_text(",".join(["Id", *HEADER[1:]]) + "\n")
    with pytest.raises(InvalidInputError, match="line 1: the header must name Label"):
        read_all(path)


def test_a_cut_off_gzip_file_is_refused(path):
    path.write_bytes(gzip.compress(f"{GOOD}\n".encode() * 500)[:-20])
    with pytest.raises(InvalidInputError, match="cannot read"):
        read_all(path)


def test_blank_lines_do_not_shorten_batches(path):
    path.write_text(f"{GOOD}\n\n" * 7)
    assert [len(batch) for batch in read_clicks(path, 3)] == [3, 3, 1]


def test_the_real_files_equal_a_plain_reading(criteo_data):
    tsv, csv = (
        criteo_data / "criteo_kaggle_train_10k.tsv",
        criteo_data / "criteo_kaggle_header_2k.csv",
    )
    assert read_all(tsv, 4096) == [by_hand(x.split("\t")) for x in tsv.read_text().splitlines()]
    lines = csv.read_text().splitlines()[1:]
    assert read_all(csv, 4096) == [by_hand(line.split(",")[1:]) for line in lines]


def test_generated_clicks_can_be_learned_from_their_ids():
    train, held_out = (next(generate_clicks(20_000, seed=seed)) for seed in (0, 1))
    assert ((train.ids >= 0) & (train.ids < np.array(TABLE_ROWS)[:, None])).all()
    scores = np.zeros(len(held_out))
    for table in np.flatnonzero(np.array(TABLE_ROWS) < 1000):
        lift = np.bincount(train.ids[table], train.labels - train.labels.mean(), 1000)
        scores += (lift / (np.bincount(train.ids[table], minlength=1000) + 10))[held_out.ids[table]]
    assert np.corrcoef(scores, held_out.labels)[0, 1] > 0.2


def test_a_generated_step_touches_as_many_rows_as_the_reference_workload():
    for batch in islice(generate_clicks(2048), 2):
        assert 16_000 < sum(len(np.unique(ids)) for ids in batch.ids) < 20_000


def test_exponents_and_a_trailing_delimiter_change_nothing(path):
    path.write_text(GOOD.replace("260", "2.6E+02") + "\t\n")
    assert read_all(path) == [by_hand(GOOD.split("\t"))]


def test_a_row_of_totals_is_refused(path):
    path.write_text("\t".join(["Id", *HEADER]) + f"\n7\t{GOOD}\nTotal\t{GOOD}\n")
    with pytest.raises(InvalidInputError, match="line 3: Id is 'Total'"):
        read_all(path)
