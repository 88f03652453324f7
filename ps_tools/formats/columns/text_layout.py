"""How a text file is laid out, judged by its first lines: its delimiter, title and header."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ps_core.arrays import Mask
from ps_core.delimited import Dialect, Records
from ps_core.errors import InvalidInputError
from ps_tools.formats.columns.text_cells import (
    INTEGER,
    NUMBER,
    VECTOR,
    grouped,
    matching,
    ungrouped,
)

_DIALECTS = [
    *(Dialect(delimiter, quoted) for delimiter in "\t;|" for quoted in (True, False)),
    Dialect(" ", quoted=False),
    Dialect(","),
    Dialect(",", quoted=False),
]
"""In order of preference. The comma comes last, since it may be a decimal mark."""
_STRAY_QUOTES = 4
_STRAY = "\N{REPLACEMENT CHARACTER}"


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    width: int
    names: list[str] | None
    """The columns' names, or None if there is no header."""
    body: Records
    """The first rows of the table itself."""
    title: Records
    declared_rows: int | None
    """The count in the first line of a word2vec or fastText file."""

    def column(self, position: int) -> pa.Array:
        """The column's non-empty cells in the first rows."""
        rows = self.body.take(np.flatnonzero(self.body.widths > position))
        cells = ungrouped(rows.columns([position]))
        return cells.filter(pc.not_equal(cells, ""))

    @property
    def decimal_mark(self) -> str:
        """A point or a comma, whichever more of the unambiguous numbers use."""
        cells = pc.split_pattern_regex(self.body.cells, r"[\s;|()\[\]]+").flatten()
        numbers = cells.filter(matching(cells, NUMBER))
        points, commas = (
            (matching(numbers, f"[{mark}]") & ~matching(numbers, grouped(mark))).sum()
            for mark in ".,"
        )
        return "," if commas > points else "."


def find_layout(head: list[str], path: Path) -> Layout | None:
    """None if these lines hold no numbers."""
    dialect, records = max(
        ((dialect, _split(head, dialect, path)) for dialect in _DIALECTS),
        key=lambda each: _score(*each),
    )
    if dialect.delimiter == " " and _has_quoted_words(records):
        records = _split(head, dialect := Dialect(" "), path)
    numeric = _numeric(dialect, records)
    numbers = np.add.reduceat(numeric.astype(int), records.starts) if records else np.empty(0)
    if not numbers.any():
        return None
    rows = [_without_trailing_blanks(records.row(n)) for n in range(len(records))]
    widths = Counter(len(rows[n]) for n in np.flatnonzero(numbers))
    width = max(widths, key=lambda each: (widths[each], each))
    usual = max(numbers[n] for n, row in enumerate(rows) if len(row) == width)
    # A damaged row must not pass for a title, so any line that is at all like a row is one.
    leads = numeric[records.starts] & (records.widths >= width)
    first = int(np.argmax((2 * numbers >= usual) | leads | _declares(rows, width)))
    names, declared, title = None, None, first
    if _declares(rows, width)[first]:
        declared, first = int(rows[first][0]), first + 1
    elif _numbers_the_columns(rows[first], rows[first + 1 :], width):
        names, first = rows[first], first + 1
    else:
        for n in range(first):
            if not numbers[n] and _could_name(_uncommented(rows[n]), width, records.widths[first]):
                names, title, first_after = _uncommented(rows[n]), n, n + 1
        first = first if names is None else first_after
    if names is not None and len(names) == width - 1 == records.widths[title]:
        names = ["", *names]  # R gives the column of row names no place in the header.
    if names is not None:
        width = max(width, len(names))
        names += [""] * (width - len(names))
    body, above = records.take(slice(first, None)), records.take(slice(title))
    return Layout(dialect, width, names, body, above, declared)


def _split(head: list[str], dialect: Dialect, path: Path) -> Records:
    """As many rows as can be split. A title may have a stray quotation mark, and so may a row."""
    lines = list(head)
    for _ in range(_STRAY_QUOTES):
        splitter = dialect.split(lines, path)
        try:
            return splitter.take(len(lines))
        except InvalidInputError:
            # Without its marks the line is a title still, or a row that is refused when it is read.
            flawed = splitter.line - 1
            lines[flawed] = lines[flawed].replace('"', _STRAY)
    return dialect.split(lines[:flawed], path).take(flawed)


def _numeric(dialect: Dialect, records: Records) -> Mask:
    cells = ungrouped(records.cells)
    numbers = matching(cells, NUMBER)
    return numbers if dialect.delimiter == " " else numbers | matching(cells, VECTOR)


def _score(dialect: Dialect, records: Records) -> tuple[int, int, bool]:
    """The right dialect leaves the most digits in cells that are numbers, beside other cells."""
    digits = np.asarray(pc.count_substring_regex(records.cells, "[0-9]"))
    digits = digits * _numeric(dialect, records)
    has_company = np.repeat(records.widths > 1, records.widths)
    # In a list of words, a quotation mark is one of them.
    is_sound = not matching(records.cells, _STRAY).any()
    return int(digits[has_company].sum()), int(digits.sum()), is_sound


def _has_quoted_words(records: Records) -> bool:
    return bool(matching(records.columns([0]), '^".').mean() > 0.8) if records else False


def _without_trailing_blanks(row: list[str]) -> list[str]:
    while row and not row[-1]:
        row.pop()
    return row


def _declares(rows: list[list[str]], width: int) -> Mask:
    """Which rows are like the "COUNT WIDTH" above word vectors."""
    return np.array([r[1:] == [str(width - 1)] and r[0].isdecimal() and width > 2 for r in rows])


def _numbers_the_columns(row: list[str], below: list[list[str]], width: int) -> bool:
    """pandas names columns 0, 1, 2 and so on. Unlike a row's values, those have no fractions."""
    cells = pa.array(row, pa.string())
    places = np.flatnonzero(matching(cells, NUMBER))
    counts = [[str(n + start) for n in range(len(places))] for start in (0, 1)]
    if len(row) != width or len(places) < 2 or [row[place] for place in places] not in counts:
        return False
    rows = [each for each in below if len(each) == width]
    columns = (pa.array([each[place] for each in rows], pa.string()) for place in places)
    return not any(matching(column, INTEGER).all() for column in columns)


def _uncommented(row: list[str]) -> list[str]:
    """`numpy.savetxt` puts a # before the header."""
    return row[1:] if row[0] == "#" and len(row) > 1 else [row[0].removeprefix("# "), *row[1:]]


def _could_name(row: list[str], width: int, cells_below: int) -> bool:
    filled = sum(map(bool, row))
    if filled > 2 and len(set(row) - {""}) <= filled / 2:
        return False  # It is a row of units or of placeholders.
    return (
        width - 1 <= len(row) <= cells_below
        and filled >= width / 2
        and (filled > 1 or len(row) == width)
    )
