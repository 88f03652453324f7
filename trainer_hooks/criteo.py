"""Clicks for the demo and the examples: Criteo's files as a stream, or generated look-alikes."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ps_core.arrays import Array, Ids, mix
from ps_core.delimited import Dialect, Records, open_lines
from ps_core.errors import InvalidInputError

DENSE_FEATURES = 13
SPARSE_FEATURES = 26
TABLE_ROWS = (
    45833188, 36746, 17245, 7413, 20243, 3, 7114, 1441, 62, 29275261, 1572176, 345138, 10,
    2209, 11267, 128, 4, 974, 14, 48937457, 11316796, 40094537, 452104, 12606, 104, 35,
)  # fmt: skip
"""The row counts of the reference DLRM's tables."""
EMPTY_ID = -1
"""The id of an empty cell. No hex id has this value."""

_NAMES = ("Label", *(f"I{i + 1}" for i in range(13)), *(f"C{i + 1}" for i in range(26)))
_TORCHREC_NAMES = ("label", *(f"int_{i}" for i in range(13)), *(f"cat_{i}" for i in range(26)))
_COLUMN_OF = {
    name.lower(): column for names in (_NAMES, _TORCHREC_NAMES) for column, name in enumerate(names)
}
_DELIMITERS = "\t,;"
_TITLE_LINES = 50
# Three zeros are left out: 1.000 is one to some writers and a thousand to others.
_ZERO_FRACTION = r"^([+-]?\d+)[.,](0{1,2}|0{4,})$"
_CELL_RULES = (
    (slice(0, 1), r"^[01]$", "0 or 1"),
    (slice(1, 14), r"^([+-]?\d{1,18})?$", "a whole number without separators, or empty"),
    (slice(14, 40), r"^[0-9a-fA-F]{0,15}$", "a hex id such as 68fd1e64, or empty"),
)
_EXPONENT = r"^[+-]?\d([.,]\d+)?[eE][+-]\d\d$"


@dataclass(frozen=True, eq=False)
class Clicks:
    """A batch of examples."""

    labels: Array
    """float32 of shape (batch,): 1 for a click."""
    counts: Ids
    """Of shape (batch, 13). An empty cell is 0."""
    ids: Ids
    """Of shape (26, batch), so that `ids.ravel()` is in the order that a TBE takes."""

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def dense(self) -> Array:
        """The counts on a signed logarithmic scale, as float32 input for dense layers."""
        return np.asarray(np.sign(self.counts) * np.log1p(np.abs(self.counts)), np.float32)


def generate_clicks(
    batch_size: int, *, seed: int = 0, table_rows: Sequence[int] = TABLE_ROWS
) -> Iterator[Clicks]:
    """Draw batches for ever. Ids are about Zipf 1.05, scattered over each table's rows.

    Each id has a hidden effect on the odds of a click, which is the same under every seed, so a
    model can learn from one seed and be judged on another.
    """
    random = np.random.default_rng(seed)
    rows = np.array(table_rows, np.int64)[:, None]
    tables = np.arange(len(rows), dtype=np.uint64)[:, None] << np.uint64(48)
    while True:
        # The inverse of the distribution function of x^-1.05 between 1 and rows + 1.
        mass = random.random((len(rows), batch_size)) * (1 - (rows + 1.0) ** -0.05)
        ranks = np.minimum(((1 - mass) ** -20).astype(np.int64), rows)
        ids = ranks * 2654435761 % rows  # a prime, so this permutes the rows
        effects = mix(ids.view(np.uint64) + tables + np.uint64(1)) / 2.0**63 - 1
        counts = random.lognormal(1, 1.5, (batch_size, DENSE_FEATURES)).astype(np.int64)
        logits = 0.6 * effects.sum(axis=0) + 0.3 * np.log1p(counts[:, 0]) - 1.5
        labels = random.logistic(size=batch_size) < logits
        yield Clicks(labels.astype(np.float32), counts, ids)


def read_clicks(path: str | PathLike[str], batch_size: int) -> Iterator[Clicks]:
    """Read a Criteo file once, in order and in bounded memory. The last batch may be short.

    Cells are split by tabs, commas or semicolons: a label, 13 integers and 26 hex ids, after an
    optional Id. A header may name them in any order, and a title may come first. The file may
    be gzipped, and is UTF-8. Anything else raises `InvalidInputError` with the line and the cause.
    """
    if batch_size < 1:
        raise InvalidInputError(f"batch_size must be at least 1, not {batch_size}")
    file = Path(path)
    try:
        with open_lines(file) as lines:
            head = list(islice(lines, _TITLE_LINES))
            layout = _find_layout(head, file)
            body = chain(head[layout.skipped :], lines)
            splitter = layout.dialect.split(body, file, layout.skipped + 1)
            if not (records := splitter.take(batch_size)):
                raise InvalidInputError(f"{str(file)!r} holds no examples")
            while records:
                values = _values(records, layout, file)
                labels = values[:, 0].astype(np.float32)
                yield Clicks(labels, values[:, 1:14].copy(), values[:, 14:].T.copy())
                records = splitter.take(batch_size)
    except UnicodeError:
        raise InvalidInputError(f"{str(file)!r} is not UTF-8 text; save it as UTF-8") from None


@dataclass(frozen=True)
class _Layout:
    dialect: Dialect
    width: int
    positions: Ids
    """Where in a line the label, the integers and the ids are."""
    skipped: int
    """The lines of the title and the header."""
    id_position: int | None


def _flaw(path: Path, line: int, cause: str) -> InvalidInputError:
    return InvalidInputError(f"{str(path)!r}: line {line}: {cause}")


def _split(line: str, path: Path) -> tuple[Dialect, list[str]]:
    """The cells of one line, by its commonest delimiter. A title may have stray quotation marks."""
    delimiter = max(_DELIMITERS, key=line.count)
    try:
        records = Dialect(delimiter).split([line], path).take(1)
    except InvalidInputError:
        records = Dialect(delimiter, quoted=False).split([line], path).take(1)
    return Dialect(delimiter), records.row(0) if records else [""]


def _is_title(cells: list[str]) -> bool:
    """A damaged example must not pass for one, so it has few cells and begins with no number."""
    return sum(map(bool, cells)) < 5 and not re.fullmatch(r"[\d.,]+", cells[0])


def _find_layout(head: list[str], path: Path) -> _Layout:
    """Go by the header if there is one, and else by the first line below any title."""
    filled = [
        (number, *_split(line, path))
        for number, line in enumerate(head, 1)
        if re.search(r'[^\s,;"]', line)
    ]
    if not filled:
        raise InvalidInputError(f"{str(path)!r} has no example in its first {_TITLE_LINES} lines")
    for number, dialect, cells in filled:
        columns = [_COLUMN_OF.get(cell.strip().lower()) for cell in cells]
        # C1 to C26 are also hex ids, so they do not make a line a header.
        if sum(column is not None and column < 14 for column in columns) > 1:
            if wrong := [name for i, name in enumerate(_NAMES) if columns.count(i) != 1]:
                raise _flaw(
                    path, number, f"the header must name {', '.join(wrong[:5])} exactly once"
                )
            positions = np.array([columns.index(i) for i in range(len(_NAMES))])
            names = [cell.strip().lower() for cell in cells]
            id_position = names.index("id") if "id" in names else None
            return _Layout(dialect, len(cells), positions, number, id_position)
        if len(cells) >= len(_NAMES) and re.fullmatch(r"\s*[\d.,]+\s*", cells[0]):
            break  # An example, which must not be skipped as part of a title.
    number, dialect, cells = next((each for each in filled if not _is_title(each[2])), filled[0])
    if len(cells) not in (len(_NAMES), len(_NAMES) + 1):
        raise _flaw(
            path,
            number,
            f"found {len(cells)} cells, and no header (Label, I1 to I13, C1 to C26) "
            "below; expected a label, 13 integers and 26 hex ids, after an optional Id, "
            "split by tabs, commas or semicolons",
        )
    # A 41st cell is an Id, unless the line ends with a delimiter and has C1 where I13 would be.
    trails = not cells[-1].strip() and any(
        re.search("[a-f]", "".join(row[14:15]).lower()) and len(row[14].strip()) == 8
        for _, _, row in filled
    )
    has_id = len(cells) > len(_NAMES) and not trails
    return _Layout(
        dialect, len(cells), np.arange(len(_NAMES)) + has_id, number - 1, 0 if has_id else None
    )


def _values(records: Records, layout: _Layout, path: Path) -> Ids:
    """The 40 numbers of each record."""
    ragged = records.misfits(layout.width)
    # Of several faults, the first in the file is reported.
    whole = records.take(slice(ragged[0])) if len(ragged) else records
    shape = (len(whole), len(_NAMES))
    groups = [_trimmed(whole.columns(layout.positions[columns])) for columns, _, _ in _CELL_RULES]
    groups[:2] = map(_without_exponents, groups[:2])
    if layout.id_position is not None:  # unused, but a row of totals has a word there
        names = whole.columns([layout.id_position])
        if (row := pc.index(pc.match_substring_regex(names, r"^\D+$"), True).as_py()) >= 0:
            raise _flaw(
                path,
                whole.lines[row],
                f"Id is {names[row].as_py()[:40]!r}, so this is no example; remove the line",
            )
    valid = np.empty(shape, bool)
    for group, (columns, pattern, _) in zip(groups, _CELL_RULES, strict=True):
        matched = pc.match_substring_regex(group, pattern).to_numpy(zero_copy_only=False)
        valid[:, columns] = matched.reshape(valid[:, columns].shape)
    if not valid.all():
        row, column = np.argwhere(~valid)[0]
        rule = next(rule for columns, _, rule in _CELL_RULES if column < columns.stop)
        cell = whole.row(row)[layout.positions[column]]
        raise _flaw(
            path, whole.lines[row], f"{_NAMES[column]} is {cell[:40]!r}, but must be {rule}"
        )
    if len(ragged):
        raise _flaw(
            path,
            records.lines[ragged[0]],
            f"found {records.widths[ragged[0]]} cells where the file "
            f"began with {layout.width}; mend or remove the line",
        )

    labels, counts, ids = groups
    counts = pc.if_else(pc.equal(counts, ""), "0", pc.utf8_ltrim(counts, "+"))
    ids = pc.if_else(pc.equal(ids, ""), str(EMPTY_ID), pc.binary_join_element_wise("0x", ids, ""))
    values = np.empty(shape, np.int64)
    for group, (columns, _, _) in zip((labels, counts, ids), _CELL_RULES, strict=True):
        values[:, columns] = group.cast(pa.int64()).to_numpy().reshape(values[:, columns].shape)
    return values


def _trimmed(cells: Any) -> Any:
    """Without no-break spaces, or the ".0" that pandas gives to integers."""
    cells = pc.utf8_trim_whitespace(cells.cast(pa.string()))
    cells = pc.replace_substring(cells, "\N{MINUS SIGN}", "-")
    return pc.replace_substring_regex(cells, _ZERO_FRACTION, r"\1")


def _without_exponents(cells: Any) -> Any:
    """Write 2.6E+02 as 260. A fraction stays one, and is refused later."""
    scientific = pc.match_substring_regex(cells, _EXPONENT)
    if not pc.any(scientific).as_py():
        return cells
    numbers = pc.replace_substring(pc.if_else(scientific, cells, "0"), ",", ".").cast(pa.float64())
    whole = pc.and_(pc.equal(numbers, pc.floor(numbers)), pc.less(pc.abs(numbers), 2.0**53))
    written = pc.if_else(whole, numbers, 0.0).cast(pa.int64()).cast(pa.string())
    return pc.if_else(pc.and_(scientific, whole), written, cells)
