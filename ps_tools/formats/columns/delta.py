"""A Delta Lake table, read through its log, since its folder also keeps rows that were deleted.

`deltalake` reads the log. Its own scan holds whole row groups on every core, so the files that the
log names are read here, a batch at a time.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

import pyarrow as pa

from ps_core.errors import InvalidInputError, PSError
from ps_tools.formats.columns.cells import Cells, plain_type
from ps_tools.formats.columns.deletion_vectors import DeletionVector
from ps_tools.formats.columns.parquet_reader import ParquetFile
from ps_tools.formats.columns.reader import list_tables
from ps_tools.formats.columns.table_file import Header, TableFile
from ps_tools.formats.hints import Hints
from ps_tools.formats.source import Listing

_KNOWN_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    # These two only add a type of column, which can hold neither ids nor values.
    "variantShredding",
    "variantType",
}


def list_delta(folder: Path, hints: Hints) -> Listing:
    return list_tables([DeltaFile(folder)], folder, folder.resolve().name, hints, "Delta Lake")


@dataclass(frozen=True)
class _Part:
    file: ParquetFile
    partition: dict[str, Any]
    deleted: DeletionVector | None

    @property
    def count(self) -> int:
        return self.file.count - (self.deleted.count if self.deleted else 0)


class DeltaFile(TableFile):
    """The version that is newest when it is opened."""

    ordered = False

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        try:
            from deltalake import DeltaTable
        except ImportError:
            raise InvalidInputError(
                f"{str(path)!r} is a Delta Lake table, and only its log says which rows it still "
                "has; pip install 'raw-embedding-streaming[delta]'"
            ) from None
        with self._reading():
            table = DeltaTable(path.absolute().as_uri())
            self._check_features(table.protocol().reader_features or ())
            self._schema, metadata = pa.schema(table.schema().to_arrow()), table.metadata()
            self.partition = metadata.partition_columns
            self._mapping = metadata.configuration.get("delta.columnMapping.mode", "none").lower()
            added = pa.table(table.get_add_actions())
            needed = {"path", "partition", "deletion_vector"}.intersection(added.column_names)
            self._parts = [self._part(action) for action in added.select(list(needed)).to_pylist()]
        self.count = sum(part.count for part in self._parts)

    def header(self) -> Header:
        return Header({field.name: plain_type(field.type) for field in self._schema})

    def read(self, names: Collection[str], most: int) -> Iterator[Cells]:
        with self._reading():
            for part in self._parts:
                batches = self._read_part(part, list(map(self._schema.field, names)), most)
                yield from part.deleted.apply(batches) if part.deleted else batches

    def _check_features(self, features: Collection[str]) -> None:
        if unknown := {name.removesuffix("-preview") for name in features} - _KNOWN_FEATURES:
            raise InvalidInputError(
                f"{str(self.path)!r} uses Delta Lake's feature {min(unknown)!r}, which import "
                "does not know; write its rows to Parquet, and import that"
            )

    def _part(self, action: dict[str, Any]) -> _Part:
        descriptor = action.get("deletion_vector")
        deleted = DeletionVector.of(descriptor, self._locate) if descriptor else None
        file = ParquetFile(self._locate(action["path"]))
        return _Part(file, action.get("partition") or {}, deleted)

    def _locate(self, address: str) -> Path:
        url = urlsplit(urljoin(self.path.absolute().as_uri() + "/", address))
        if url.scheme != "file":
            raise ValueError(f"its log names {address!r}, which is not a local file")
        return Path(unquote(url.path))

    def _read_part(self, part: _Part, fields: list[pa.Field], most: int) -> Iterator[Cells]:
        """A column that is newer than the file holds nulls."""
        in_file = part.file.schema()
        stored = {
            field.name: name
            for field in fields
            if field.name not in self.partition and (name := self._stored_name(field, in_file))
        }
        for cells in part.file.read(stored.values(), most):
            columns = {
                field.name: self._as_type(cells.plain(stored[field.name]), field.type)
                if field.name in stored
                else pa.repeat(pa.scalar(part.partition.get(field.name), field.type), len(cells))
                for field in fields
            }
            yield replace(cells, columns=columns)

    def _stored_name(self, field: pa.Field, stored: pa.Schema | pa.StructType) -> str | None:
        """With mapped columns, a file has its own names for them, so that they can be renamed."""
        about = field.metadata or {}
        if self._mapping == "id":
            numbers = {(each.metadata or {}).get(b"PARQUET:field_id"): each.name for each in stored}
            return numbers.get(about[b"delta.columnMapping.id"])
        is_mapped = self._mapping == "name"
        name = about[b"delta.columnMapping.physicalName"].decode() if is_mapped else field.name
        return {each.name.lower(): each.name for each in stored}.get(name.lower())

    def _as_type(self, column: pa.Array, kind: pa.DataType) -> pa.Array:
        """A file keeps the type that the column had when the file was written."""
        if not pa.types.is_struct(kind):
            return column.cast(kind)
        members = [
            self._as_type(column.field(name), member.type)
            if (name := self._stored_name(member, column.type))
            else pa.nulls(len(column), member.type)
            for member in kind
        ]
        return pa.StructArray.from_arrays(members, [m.name for m in kind], mask=column.is_null())

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except PSError:
            raise
        except Exception as error:  # The library raises even the base class, for a missing file.
            cause = " ".join(str(error).split())[:400]
            raise InvalidInputError(
                f"cannot read {str(self.path)!r} as a Delta Lake table ({cause}); give a whole "
                "copy of its folder, with the _delta_log"
            ) from None
