"""Lines of text with cells between delimiters: the one reader of users' tables and click logs.

The `csv` module splits the lines, and Arrow holds the cells. Callers say what the cells mean.
"""

import csv
import gzip
import io
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ps_core.arrays import Ids
from ps_core.errors import InvalidInputError

UTF_8 = "utf-8-sig"
"""UTF-8, with or without the byte-order mark that spreadsheets write."""

_LINE_CHARS = 1 << 22
_GZIP = b"\x1f\x8b"


@contextmanager
def open_lines(path: Path, encoding: str = UTF_8) -> Iterator[Iterator[str]]:
    """The lines of a file, which may be gzipped or a pipe.

    Raises `UnicodeError` if the file has another encoding, since only the caller knows the cure.
    """
    try:
        with path.open("rb") as raw:
            data = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == _GZIP else raw
            yield _bounded_lines(io.TextIOWrapper(data, encoding), path)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidInputError(f"cannot read {str(path)!r}: {cause}") from None


def _bounded_lines(text: io.TextIOWrapper, path: Path) -> Iterator[str]:
    while line := text.readline(_LINE_CHARS):
        if len(line) == _LINE_CHARS:
            raise InvalidInputError(
                f"{str(path)!r} has a line of over {_LINE_CHARS:,} characters; put each row on a "
                "line of its own"
            )
        yield line


@dataclass(frozen=True)
class Records:
    """Some rows of a file, none of which is blank. They may differ in their number of cells."""

    cells: pa.Array
    """The cells of all rows in order, without the spaces around them."""
    starts: Ids
    """The place of each row's first cell."""
    widths: Ids
    lines: Ids
    """The line on which each row begins, counted from 1."""

    def __len__(self) -> int:
        return len(self.lines)

    def take(self, rows: Ids | slice) -> "Records":
        return Records(self.cells, self.starts[rows], self.widths[rows], self.lines[rows])

    def columns(self, positions: Ids | list[int]) -> pa.Array:
        """The cells at these positions, row after row. Every row must be wide enough."""
        return self.cells.take((self.starts[:, None] + positions).ravel())

    def row(self, number: int) -> list[str]:
        cells: list[str] = self.cells.slice(self.starts[number], self.widths[number]).to_pylist()
        return cells

    def misfits(self, width: int) -> Ids:
        """The rows that have fewer cells than `width`, or anything in further cells."""
        ends = self.starts + self.widths
        surplus = self.chars_between(np.minimum(self.starts + width, ends), ends)
        return np.flatnonzero((self.widths < width) | (surplus > 0))

    def chars_between(self, starts: Ids, ends: Ids) -> Ids:
        totals = np.concatenate(([0], np.cumsum(pc.binary_length(self.cells).to_numpy())))
        return np.asarray(totals[ends] - totals[starts], np.int64)


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    """A space stands for any number of spaces."""
    quoted: bool = True
    """If False, a quotation mark is a character like any other, as in a list of words."""

    def split(self, lines: Iterable[str], path: Path, first_line: int = 1) -> "Splitter":
        return Splitter(self, lines, path, first_line)


class Splitter:
    """Takes rows from lines, so many at a time."""

    def __init__(self, dialect: Dialect, lines: Iterable[str], path: Path, first_line: int) -> None:
        self._path = path
        self._first_line = first_line
        self.line = first_line
        """Where the next row begins."""
        self._reader = csv.reader(
            lines,
            delimiter=dialect.delimiter,
            quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=True,
        )

    def take(self, count: int) -> Records:
        """The next rows that are not blank. There are fewer than `count` only at the end."""
        rows, lines = [], []
        for line, row in islice(self._filled_rows(), count):
            rows.append(row)
            lines.append(line)
        nested = pa.array(rows, pa.large_list(pa.large_string()))
        edges = nested.offsets.to_numpy()
        cells = pc.ascii_trim_whitespace(nested.flatten())  # A no-break space may be a word.
        return Records(cells, edges[:-1], np.diff(edges), np.array(lines, np.int64))

    def _filled_rows(self) -> Iterator[tuple[int, list[str]]]:
        try:
            for row in self._reader:
                line, self.line = self.line, self._first_line + self._reader.line_num
                if any(map(str.strip, row)):
                    yield line, row
        except csv.Error as error:
            raise InvalidInputError(
                f"line {self.line} of {str(self._path)!r} cannot be split into cells ({error}); "
                "look for a quotation mark that is not closed, or not doubled"
            ) from None
