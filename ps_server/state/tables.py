"""Creating, changing and dropping tables: which schemas agree, and when a layout is added."""

import secrets
from collections.abc import Iterable
from dataclasses import fields, replace

from ps_core import key_tables, limits, wire
from ps_core.errors import ConflictError, InvalidInputError
from ps_core.schema import TableSchema
from ps_server.state.catalog import Catalog
from ps_server.state.commit import Commit
from ps_server.state.entries import StoredTable, edited
from ps_server.v1 import store_pb2 as pb


def new_table_id() -> int:
    """Random, so that no crash can make two tables share a key space."""
    return (secrets.randbits(62) + 1) << 1


def new_table(catalog: Catalog, model: str, schema: TableSchema, pending: int = 0) -> pb.Table:
    """An entry for the next commit, which already holds `pending` new tables."""
    key_tables.check_name_is_free(schema)
    if len(catalog.tables) + pending >= limits.TABLES:
        raise InvalidInputError(f"a server holds at most {limits.TABLES} tables; drop some")
    entry = pb.Table(
        id=new_table_id(),
        model=model,
        schema=wire.encode_schema(schema),
        created=catalog.position + 1,
    )
    return with_boundaries(entry, (0, schema.dim))


def with_boundaries(entry: pb.Table, boundaries: Iterable[int]) -> pb.Table:
    """Add a layout to the entry, unless its last has these boundaries and suits its schema."""
    known = entry.layouts[-1].boundaries if entry.layouts else ()
    layout = pb.Layout(
        boundaries=sorted({*known, *boundaries}),
        state=entry.schema.state,
        raw_ids=entry.schema.raw_ids,
    )
    if entry.layouts and layout == entry.layouts[-1]:
        return entry
    if len(layout.boundaries) > limits.COLUMN_SLICES + 1:
        raise InvalidInputError(
            f"table {entry.schema.name!r} would have over {limits.COLUMN_SLICES} column slices; "
            "use wider slices, or drop the table to forget those of earlier runs"
        )
    entry = edited(entry)
    entry.layouts.append(layout)
    return entry


def check_same_rows(table: StoredTable, schema: TableSchema) -> None:
    have = table.schema
    if (have.dim, have.dtype) != (schema.dim, schema.dtype):
        raise _conflict(table, f"{have.dim} x {have.dtype}", f"{schema.dim} x {schema.dtype}")


def redeclared(catalog: Catalog, table: StoredTable, schema: TableSchema) -> pb.Table:
    """The table's entry under a new schema, which must fit the rows that it may have."""
    check_same_rows(table, schema)
    have, want = table.schema.num_rows, schema.num_rows
    if want is not None and (table.entry.written if have is None else want < have):
        raise _conflict(table, f"num_rows={have}", f"num_rows={want}; it can only grow")
    if schema == table.schema:
        return edited(table.entry)
    entry = edited(table.entry, redeclared=catalog.position + 1)
    entry.schema.CopyFrom(wire.encode_schema(schema))
    entry.full &= want == have
    return with_boundaries(entry, ())


def create(catalog: Catalog, model: str, schema: TableSchema) -> Commit:
    catalog.model(model).check_writable()
    catalog.model(model).check_not_rolling_back()
    table = catalog.model(model).tables.get(schema.name)
    if table is None:
        return Commit(stored=pb.Entries(tables=[new_table(catalog, model, schema)]))
    entry = redeclared(catalog, table, _merged(table, schema))
    return Commit(stored=pb.Entries(tables=[entry] if entry != table.entry else []))


def _merged(table: StoredTable, schema: TableSchema) -> TableSchema:
    """Fields left at their defaults are ignored, so a script may re-create a trainer's table."""
    check_same_rows(table, schema)
    have, default = table.schema, TableSchema(schema.name, schema.dim)
    for name in {field.name for field in fields(schema)} - {"dtype", "num_rows", "shape"}:
        if getattr(schema, name) not in (getattr(default, name), getattr(have, name)):
            raise _conflict(table, f"{name}={getattr(have, name)!r}", repr(getattr(schema, name)))
    if schema.num_rows in (None, have.num_rows):
        return have
    return replace(have, num_rows=schema.num_rows, shape=schema.shape)


def drop(catalog: Catalog, name: str, table: str) -> Commit:
    """Drop a table with its text keys. A lost table stops counting as lost, even if absent."""
    commit, model = Commit(), catalog.model(name)
    model.check_writable()
    doomed = {table, *key_tables.names_for(key_tables.owner_of(table) or table)}
    if doomed.intersection(model.entry.loss.tables):
        entry = edited(model.entry)
        entry.loss.tables[:] = [each for each in entry.loss.tables if each not in doomed]
        commit.stored.models.append(entry)
    found = sorted(each for each in doomed if each in model.tables) or [table] * (not commit)
    commit.removed.tables.extend(model.find(each, exact=True).entry for each in found)
    return commit


def _conflict(table: StoredTable, have: str, want: str) -> ConflictError:
    return ConflictError(
        f"table {table.name!r} of model {table.entry.model!r} exists with {have}, not {want}; "
        "drop it first, or use another table or model name"
    )
