"""The tables in files of columns, of any format."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from ps_client.backup.arrow import RAW_ID, STATE, STEP
from ps_core import key_tables, limits
from ps_core.arrays import BFLOAT16, Array, DType, Ids
from ps_core.batch import RowBatch
from ps_core.errors import InvalidInputError
from ps_core.schema import Progress, StateField, TableSchema
from ps_tools.formats.columns.cells import Cells, element_type, is_number
from ps_tools.formats.columns.choice import id_column, key_column, may_have_ids, values_columns
from ps_tools.formats.columns.table_file import Header, TableFile
from ps_tools.formats.hints import Hints, converted
from ps_tools.formats.ledger import repeated_id
from ps_tools.formats.manifest import Manifest, warn_if_changed, with_room_for
from ps_tools.formats.source import Listing, Provenance, TableRows

logger = logging.getLogger(__name__)

_KEY_BYTES = 128
"""About what an id and its key take, while they are read without their row."""


def list_tables(
    files: Sequence[TableFile], root: Path, default_name: str, hints: Hints, format_: str
) -> Listing:
    """Files with the same metadata are parts of one table. With none, it has the default name."""
    hints.allow_only(
        format_, "name", "dtype", "id_column", "key_column", "values_column", "row_numbers"
    )
    groups = defaultdict(list)
    for part in files:
        groups[part.manifest].append(part)
    tables: list[tuple[str, Callable[[], TableRows]]] = []
    progresses = []
    for text, parts in groups.items():
        if text is None:
            name = hints.name or default_name
            tables.append((name, partial(_table, name, parts, None, 0, hints)))
            continue
        about, keyed = Manifest.decode(text, parts[0].path), hints
        progresses.append(about.progress)
        if not hints.key_column and about.key_column in parts[0].header().types:
            keyed = replace(hints, key_column=about.key_column)
        for claim in about.schemas:
            name, step = hints.name or claim.name, about.progress.step or 0
            tables.append((name, partial(_table, name, parts, claim, step, keyed)))
    if hints.name and len(tables) > 1:
        raise InvalidInputError(
            f"--name is for one table, and {str(root)!r} holds several; give the path of one file"
        )
    return Listing([file.path for file in files], tables, Progress.of_tables(progresses))


@dataclass(frozen=True)
class _Field:
    """The columns that make one array of a batch."""

    names: list[str]
    width: int | None
    """The length of the vectors in a single column, or None for columns of numbers."""

    def __str__(self) -> str:
        first, last = self.names[0], self.names[-1]
        return f"column {first!r}" if first == last else f"columns {first!r} to {last!r}"

    def take(self, cells: Cells) -> Array:
        if self.width is not None:
            return cells.vectors(self.names[0], self.width)
        return np.stack([cells.numbers(name) for name in self.names], axis=1)


@dataclass(frozen=True)
class _ChosenColumns:
    """A table's parts, and the columns that were chosen from the first of them that has rows."""

    parts: list[TableFile]
    first: TableFile
    header: Header
    ids: str | None
    values: _Field
    keys: str | None
    hashed: bool
    """True if ids are hashes of the keys. If False and `ids` is None, they are row numbers."""

    @property
    def numbered(self) -> bool:
        return self.ids is None and not self.hashed

    @property
    def dim(self) -> int:
        return self.values.width or len(self.values.names)

    def cells(self, names: list[str], row_bytes: int) -> Iterator[Cells]:
        """Read the columns. Empty rows are skipped, unless that would shift row-number ids."""
        most = max(limits.BATCH_BYTES // row_bytes, 1)
        essential = [name for name in names if name in (self.ids, self.keys, *self.values.names)]
        for part in self.parts:
            for cells in part.read(names, most):
                if kept := cells if self.numbered else cells.without_empty(essential or names):
                    yield kept

    def ids_in(self, cells: Cells) -> Ids:
        if self.keys is not None and self.hashed:
            return key_tables.hashes(key_tables.encode(cells.keys(self.keys, required=True)))
        return cells.rows if self.ids is None else cells.ids(self.ids)

    def id_batches(self) -> Iterator[Ids]:
        column = self.ids or self.keys or self.values.names[0]  # Any will do to number the rows.
        return map(self.ids_in, self.cells([column], _KEY_BYTES))

    def key_batches(self, column: str) -> Iterator[tuple[Ids, list[str]]]:
        for cells in self.cells([*filter(None, [self.ids]), column], _KEY_BYTES):
            keys = cells.keys(column, required=False)
            has_key = np.fromiter(map(bool, keys), bool, len(keys))
            yield self.ids_in(cells)[has_key], list(filter(None, keys))

    def dtype_of(self, field: _Field, claimed: DType | None = None) -> DType:
        """The field's type. Parquet lacks bfloat16, so that claim is checked on every row."""
        stored = field.take(self.first.head(field.names, 1)).dtype
        if claimed == BFLOAT16 and stored == np.float32:
            arrays = map(field.take, self.cells(field.names, 4 * self.dim))
            return BFLOAT16 if all(map(_is_widened, arrays)) else stored
        return stored


def _table(
    name: str, parts: list[TableFile], claim: TableSchema | None, step: int, hints: Hints
) -> TableRows:
    chosen, count = _choose_columns(parts, claim, hints), sum(part.count for part in parts)
    if claim is None:
        dtype = hints.embedding_dtype(chosen.dtype_of(chosen.values), str(chosen.values))
        num_rows = count if chosen.numbered else None
        schema = hints.fitted(TableSchema(name, chosen.dim, dtype, num_rows))
    else:
        schema = _as_found(claim, chosen, count, hints)
        if name != schema.name:
            schema = replace(schema, name=name, state_key="")
    used = [*filter(None, [chosen.ids, chosen.keys]), *chosen.values.names]
    has_steps = STEP not in used and pa.types.is_integer(chosen.header.types.get(STEP, pa.null()))
    used += [STEP] * has_steps + [RAW_ID] * schema.raw_ids + [STATE + f.name for f in schema.state]
    ignored = tuple(column for column in chosen.header.shown if column not in used)
    ids = "(hashes of the keys)" if chosen.hashed else chosen.ids
    provenance = Provenance(ids, tuple(chosen.values.names), ignored, chosen.keys)
    if not chosen.first.ordered and (twice := repeated_id(chosen.id_batches())) is not None:
        raise InvalidInputError(
            f"{str(chosen.first.path)!r} has several rows with id {twice}, and no order that says "
            "which is the last; delete all but one of them"
        )
    warn = cache(logger.warning)  # once, though the rows are read twice
    batches = partial(_batches, chosen, schema, used, None if has_steps else step, hints, warn)
    keys = partial(chosen.key_batches, chosen.keys) if chosen.keys else None
    return TableRows(schema, count, batches, provenance, keys)


def _choose_columns(
    parts: list[TableFile], claim: TableSchema | None, hints: Hints
) -> _ChosenColumns:
    filled = [part for part in parts if part.count]
    if not filled and claim is None:
        raise InvalidInputError(
            f"{str(parts[0].path)!r} has no rows, so its width is unknown; check what wrote it"
        )
    if hints.row_numbers and not parts[0].ordered:
        raise InvalidInputError(
            f"the rows of {str(parts[0].path)!r} have no order, and so no numbers; pass --id-column"
        )
    if hints.row_numbers and len(filled) > 1:
        raise InvalidInputError(
            f"--row-numbers is for a single file, since {len(filled)} parts have no sure order; "
            "write them with a column of ids"
        )
    first = (filled or parts)[0]
    header = first.header()
    names = values_columns(first, header, hints)
    if first.count and not first.head(names, 1):
        raise InvalidInputError(
            f"{str(first.path)!r} has nothing in {_Field(names, None)}; check what wrote it, or "
            "name others with --values-column"
        )
    width = None
    if element_type(header.types[names[0]]) is not None:
        width = _width_of(first, names[0], claim.dim if claim else 0)
        if not width:
            raise InvalidInputError(
                f"{first.head(names, 1).place_of(0)} has no values in "
                f"column {names[0]!r}; mend that row or leave it out"
            )
    else:
        for part in filled[1:]:
            if (others := values_columns(part, part.header(), hints)) != names:
                raise InvalidInputError(
                    f"{str(part.path)!r} has {len(others)} values in {_Field(others, None)}, "
                    f"unlike {str(first.path)!r}; give all parts the same columns"
                )
    ids, keys = None, key_column(first, header, hints.key_column) if hints.key_column else None
    taken = [*names, *[RAW_ID] * bool(claim and claim.raw_ids), *filter(None, [keys])]
    hashed = bool(keys) and not (
        hints.row_numbers or hints.id_column or may_have_ids(header, taken)
    )
    if not (hints.row_numbers or hashed):
        ids = id_column(filled or parts, header, hints.id_column, taken)
    if ids in names:
        raise InvalidInputError(
            f"column {ids!r} would hold both ids and values; change --id-column or --values-column"
        )
    return _ChosenColumns(parts, first, header, ids, _Field(names, width), keys, hashed)


def _width_of(part: TableFile, name: str, if_empty: int) -> int:
    return int(head.widths(name)[0]) if (head := part.head([name], 1)) else if_empty


def _as_found(claim: TableSchema, chosen: _ChosenColumns, count: int, hints: Hints) -> TableSchema:
    """An export's schema, corrected to what its columns really hold."""
    dtype = chosen.dtype_of(chosen.values, claim.dtype)
    if claim.kind == "embedding":
        dtype = hints.embedding_dtype(dtype, str(chosen.values))
    state = tuple(
        replace(each, dtype=chosen.dtype_of(_state_field(each, chosen.dim), each.dtype))
        for each in claim.state
        if _holds_state(chosen, each)
    )
    schema = replace(
        claim,
        dim=chosen.dim,
        dtype=dtype,
        shape=claim.shape if chosen.dim == claim.dim else None,
        state=state,
        raw_ids=claim.raw_ids and RAW_ID in chosen.header.types and chosen.ids != RAW_ID,
    )
    schema = with_room_for(schema, chosen.id_batches(), count)
    warn_if_changed(claim, schema)
    return schema


def _holds_state(chosen: _ChosenColumns, state: StateField) -> bool:
    kind = chosen.header.types.get(name := STATE + state.name, pa.null())
    if state.per_row:
        return is_number(kind)
    is_vector = element_type(kind) is not None
    return is_vector and _width_of(chosen.first, name, chosen.dim) == chosen.dim


def _state_field(state: StateField, dim: int) -> _Field:
    return _Field([STATE + state.name], None if state.per_row else dim)


def _batches(
    chosen: _ChosenColumns,
    schema: TableSchema,
    names: list[str],
    step: int | None,
    hints: Hints,
    warn: Callable[..., None],
) -> Iterator[RowBatch]:
    """Every row gets `step`. It is None if a column holds the rows' steps."""
    convert, empty = hints.dtype == schema.dtype, sum(part.count for part in chosen.parts)
    for cells in chosen.cells(names, schema.row_bytes):
        count, state = len(cells), {}
        empty -= count
        for each in schema.state:
            values = _typed(cells, _state_field(each, schema.dim), each.dtype, convert=False)
            state[each.name] = values.reshape(each.shape(count, schema.dim))
        yield RowBatch(
            chosen.ids_in(cells),
            _typed(cells, chosen.values, schema.dtype, convert=convert),
            cells.steps(STEP) if step is None else np.full(count, step, np.int64),
            state,
            cells.ids(RAW_ID) if schema.raw_ids else None,
        )
    if empty:
        warn("passed over rows of table %r that have neither id nor values: %d", schema.name, empty)


def _typed(cells: Cells, field: _Field, dtype: DType, *, convert: bool) -> Array:
    values, where = field.take(cells), f"{field} of {str(cells.path)!r}"
    if dtype == BFLOAT16 and _is_widened(values):
        return (values.view(np.uint32) >> 16).astype(np.uint16).view(BFLOAT16)
    if values.dtype != dtype and not convert:
        raise InvalidInputError(
            f"{where}: its type is {values.dtype}, but {dtype} in the first part; give the parts "
            "one type, or pass --dtype to convert the values"
        )
    return converted(values, dtype, where)


def _is_widened(values: Array) -> bool:
    """A bfloat16 is the upper half of a float32."""
    return values.dtype == np.float32 and not (values.view(np.uint32) & 0xFFFF).any()
