"""A Delta Lake table, read through its log, since its folder also keeps rows that were deleted."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import reduce
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from ps_core.errors import InvalidInputError
from ps_tools.formats.columns.cells import Cells, plain_type
from ps_tools.formats.columns.parquet_reader import ParquetFile
from ps_tools.formats.columns.reader import list_tables
from ps_tools.formats.columns.table_file import Header, TableFile
from ps_tools.formats.hints import Hints
from ps_tools.formats.source import Listing

_PLAIN_FEATURES = {"timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"}
"""With only these, the table is just the rows of the files in its log."""


def list_delta(folder: Path, hints: Hints) -> Listing:
    return list_tables([DeltaFile(folder)], folder, folder.resolve().name, hints, "Delta Lake")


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
            self._table = DeltaTable(path.absolute().as_uri())
            self._schema = pa.schema(self._table.schema().to_arrow())
            self.partition = self._table.metadata().partition_columns
            protocol, paths = self._table.protocol(), list(map(Path, self._table.file_uris()))
        # Reader version 2 stands for mapped columns.
        is_plain = protocol.min_reader_version != 2 and _PLAIN_FEATURES.issuperset(
            protocol.reader_features or ()
        )
        self._files = (
            list(map(ParquetFile, paths)) if is_plain and all(map(Path.is_file, paths)) else []
        )
        stored = (set(file.header().types) for file in self._files)
        self._stored: set[str] = reduce(set.intersection, stored, set(self._schema.names))
        plain = (field.name for field in self._schema if not pa.types.is_nested(field.type))
        self.count = sum(map(len, self.read([next(plain, self._schema.names[0])], 1 << 20)))

    def header(self) -> Header:
        return Header({field.name: plain_type(field.type) for field in self._schema})

    def read(self, names: Collection[str], most: int) -> Iterator[Cells]:
        """The library's scan holds whole row groups on every core, so it is the last resort."""
        if self._files and self._stored.issuperset(names):
            return chain.from_iterable(file.read(names, most) for file in self._files)
        return self._scan(names, most)

    def _scan(self, names: Collection[str], most: int) -> Iterator[Cells]:
        start = 0
        with self._reading():
            for batch in pa.RecordBatchReader.from_stream(self._table.scan(sorted(set(names)))):
                for first in range(0, len(batch), most):
                    piece = batch.slice(first, most)
                    columns = dict(zip(piece.schema.names, piece.columns, strict=True))
                    yield Cells(columns, self.path, np.arange(start, start + len(piece)))
                    start += len(piece)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The library raises even the base class, for a missing file.
            cause = " ".join(str(error).split())[:400]
            raise InvalidInputError(
                f"cannot read {str(self.path)!r} as a Delta Lake table ({cause}); give a whole "
                "copy of its folder, with the _delta_log"
            ) from None
