"""A table in a text file: CSV, TSV, or the word vectors of GloVe, word2vec and fastText."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ps_core import limits
from ps_core.delimited import UTF_8, Records, open_lines
from ps_core.errors import InvalidInputError
from ps_tools.formats.columns.cells import Cells
from ps_tools.formats.columns.choice import runs_of
from ps_tools.formats.columns.reader import list_tables
from ps_tools.formats.columns.table_file import Header, TableFile
from ps_tools.formats.columns.text_cells import (
    INTEGER,
    NUMBER,
    VECTOR,
    WHOLE,
    TextCells,
    grouped,
    matching,
)
from ps_tools.formats.columns.text_layout import find_layout
from ps_tools.formats.hints import Hints
from ps_tools.formats.kinds import unknown_format
from ps_tools.formats.source import Listing

logger = logging.getLogger(__name__)

_HEAD_LINES = 300
_HEAD_CHARS = limits.MIB // 4
"""With long lines, the sample ends after this many characters, once it has ten rows."""
_BATCH_CELLS = 1 << 17


def list_text(path: Path, hints: Hints) -> Listing:
    try:
        "".encode(hints.encoding or UTF_8)
    except LookupError:
        raise InvalidInputError(
            f"{hints.encoding!r} is no encoding; give one like cp1252"
        ) from None
    file = TextFile(path, hints.encoding)
    hints = replace(file.completed(hints), encoding=None)
    if hints.dtype is None:
        hints = replace(hints, dtype=np.dtype("float32"))
    name = re.sub(r"(?i)(\.(csv|tsv|tab|txt|vec|emb|dat))?(\.gz)?$", "", path.name)
    return list_tables([file], path, name, hints, "text")


class TextFile(TableFile):
    """Without a header, its columns are named 1, 2, 3 and so on."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        super().__init__(path)
        self._encoding = encoding or UTF_8
        if (layout := find_layout(self._head(), path)) is None:
            raise unknown_format(path, "a known format, and has no lines of numbers")
        if not layout.body:
            raise InvalidInputError(f"{str(path)!r} has no rows; check what wrote it")
        self._layout, self._decimal_mark = layout, layout.decimal_mark
        self._positions = self._named_positions()
        self._types = self._judged_types()
        self.count = sum(map(len, self._records(_BATCH_CELLS)))
        if layout.declared_rows not in (None, self.count):
            raise InvalidInputError(
                f"{str(path)!r} declares {layout.declared_rows:,} rows and has {self.count:,}; if "
                "it was cut short, fetch it again, and else remove the line that gives the count"
            )
        if layout.title:
            first = " ".join(layout.title.row(0)).strip()[:60]
            logger.warning("passed over a title of %d lines: %r", len(layout.title), first)

    def header(self) -> Header:
        return Header(self._types)

    def read(self, names: Collection[str], most: int) -> Iterator[Cells]:
        start, names = 0, list(names)
        for records in self._records(most):
            records, words = self._fitted(records)
            columns = {name: records.columns([self._positions[name]]) for name in names}
            if words is not None and "1" in columns:
                columns["1"] = words
            rows = np.arange(start, start := start + len(records))
            yield TextCells(columns, self.path, rows, records.lines, self._decimal_mark)

    def completed(self, hints: Hints) -> Hints:
        """Without a header, the first column may hold ids or keys, and the rest are values."""
        if self._layout.names is not None:
            return hints
        named = [name for name in (hints.id_column, hints.key_column) if name]
        rest = [name for name in self._types if name not in named]
        if hints.values_column is not None or not rest:
            return hints
        lead = rest[0]
        if self._types[lead] == pa.string() and not hints.key_column:
            hints, rest = replace(hints, key_column=lead), rest[1:]
        elif self._could_hold_ids(lead) and not (hints.row_numbers or named):
            if not self._are_word_vectors and all(map(self._is_whole, rest)):
                raise self._ask(lead)
            hints, rest = replace(hints, id_column=lead), rest[1:]
        elif self._layout.declared_rows is not None and not named:
            hints, rest = replace(hints, key_column=lead), rest[1:]
        if not rest:
            raise unknown_format(self.path)
        is_plain = self._are_word_vectors or all(map(self._is_whole, rest))
        if not is_plain and (self._is_whole(rest[0]) or self._types[rest[0]] == pa.string()):
            raise self._ask(rest[0])
        self._types |= {
            name: pa.float64() for name in rest if not pa.types.is_list(self._types[name])
        }
        return replace(hints, values_column=",".join(rest), row_numbers=not hints.id_column)

    @property
    def _are_word_vectors(self) -> bool:
        layout = self._layout
        has_words = layout.names is None and self._types.get("1") == pa.string()
        return layout.declared_rows is not None or (has_words and layout.dialect.delimiter == " ")

    def _sample(self, name: str) -> pa.Array:
        return self._layout.column(self._positions[name])

    def _is_whole(self, name: str) -> bool:
        cells = self._sample(name)
        if not matching(cells, WHOLE).all():
            return False
        values = np.asarray(pc.replace_substring(cells, ",", ".").cast(pa.float64()))
        return bool((values == np.floor(values)).all())

    def _could_hold_ids(self, name: str) -> bool:
        cells = self._sample(name)
        is_unique = len(pc.unique(cells)) == len(cells)
        is_whole = self._is_whole(name) or matching(cells, INTEGER).mean() > 0.9
        return is_whole and (is_unique or self._layout.declared_rows is not None)

    def _ask(self, name: str) -> InvalidInputError:
        return InvalidInputError(
            f"{str(self.path)!r} has no header, and its column {name} may or may not hold values; "
            "add a header, or give columns by their numbers from 1, as in --id-column 1 "
            "--key-column 2 --values-column 3,4,5 (or --row-numbers --values-column '*')"
        )

    def _head(self) -> list[str]:
        head: list[str] = []
        chars = filled = 0
        with self._lines() as lines:
            for line in islice(lines, 100 * _HEAD_LINES):
                head.append(line)
                chars, filled = chars + len(line), filled + bool(line.strip(" \t\n,;"))
                if filled == _HEAD_LINES or (chars > _HEAD_CHARS and filled > 10):
                    break
        return head

    def _named_positions(self) -> dict[str, int]:
        """Each column's position by name. Empty unnamed columns go, except among bare values."""
        layout = self._layout
        margin = next((n for n in range(layout.width) if len(layout.column(n))), 0)
        given = layout.names or [""] * layout.width
        unnamed = "{}" if layout.names is None else "(column {})"
        names = {
            position: name or unnamed.format(position + 1)
            for position, name in enumerate(given)
            if name or (len(layout.column(position)) if layout.names else position >= margin)
        }
        if twice := [name for name, count in Counter(names.values()).items() if count > 1]:
            raise InvalidInputError(
                f"the header of {str(self.path)!r} names {twice[0]!r} more than once; rename one"
            )
        return {name: position for position, name in names.items()}

    def _judged_types(self) -> dict[str, pa.DataType]:
        """These only guide the choice of columns. A cell is parsed by its column's role."""
        types = {name: _type_of(self._sample(name)) for name in self._positions}
        if self._layout.names is None:
            # A vocabulary that is sorted begins with numerals.
            is_spaced = self._layout.dialect.delimiter == " " and "1" in types
            if is_spaced and not matching(self._sample("1"), NUMBER).all():
                types["1"] = pa.string()
            return types
        for run in runs_of(types):
            # A dimension that begins with zeros is no column of ids.
            integers = [name for name in run if types[name] == pa.int64()]
            suspect = run[0] in integers and integers != run and self._could_hold_ids(run[0])
            types |= dict.fromkeys(integers[suspect:], pa.float64())
        return types

    def _records(self, most: int) -> Iterator[Records]:
        first_line, width = int(self._layout.body.lines[0]), self._layout.width
        row_chars = int(self._layout.body.chars_between(np.array([0]), np.array([-1]))[0])
        cells = max(width, row_chars // len(self._layout.body) // 8)
        with self._lines() as lines:
            body = islice(lines, first_line - 1, None)
            splitter = self._layout.dialect.split(body, self.path, first_line)
            while records := splitter.take(min(most, _BATCH_CELLS // cells + 1)):
                yield records

    def _fitted(self, records: Records) -> tuple[Records, pa.Array | None]:
        """The rows, and their first column if a word has spaces in it, as a few of GloVe's do."""
        width = self._layout.width
        if not len(misfits := records.misfits(width)):
            return records, None
        words, starts = records.columns([0]).to_pylist(), records.starts.copy()
        for row in misfits:
            cells = records.row(row)
            word = [cell for cell in cells if cell][: 1 - width]
            is_spaced = self._are_word_vectors and len(word) > 1
            if not is_spaced or re.match(NUMBER, word[-1]):
                count = len(cells) - (not cells[-1])
                raise InvalidInputError(
                    f"line {records.lines[row]} of {str(self.path)!r} has {count} cells, where "
                    f"other lines have {width}; mend or remove that line"
                )
            words[row] = " ".join(word)
            starts[row] += len(word) - 1
        return replace(records, starts=starts), pa.array(words, pa.large_string())

    @contextmanager
    def _lines(self) -> Iterator[Iterator[str]]:
        try:
            with open_lines(self.path, self._encoding) as lines:
                yield lines
        except UnicodeError:
            name = "UTF-8" if self._encoding == UTF_8 else self._encoding
            cure = "if it is text, save it as UTF-8 or pass --encoding, such as cp1252 or utf-16"
            raise unknown_format(self.path, f"{name} text", cure) from None


def _type_of(cells: pa.Array) -> pa.DataType:
    """The type of most cells. A stray cell does not change it, and is refused by its line."""
    if not len(cells):
        return pa.string()
    if matching(cells, INTEGER).all():
        return pa.int64()
    spellings = [NUMBER, grouped(","), grouped(".")]
    numbers = matching(cells, "|".join(spellings))
    if (matching(cells, VECTOR) & ~numbers).mean() > 0.5:
        return pa.list_(pa.float64() if matching(cells, "[.eE]").any() else pa.int64())
    if matching(cells, INTEGER).mean() > 0.6 and not numbers.all():
        return pa.int64()
    return pa.float64() if numbers.mean() > 0.6 else pa.string()
