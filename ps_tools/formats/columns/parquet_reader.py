"""One Parquet file, with the columns that it has without storing them.

Those are the keys of its Hive partition, which are in its path, and a pandas index of evenly spaced
integers, which is in its metadata.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from pyarrow.fs import LocalFileSystem

from ps_core import limits
from ps_core.errors import InvalidInputError
from ps_tools.formats import manifest
from ps_tools.formats.columns.cells import Cells, plain_type
from ps_tools.formats.columns.reader import list_tables
from ps_tools.formats.columns.table_file import UNNAMED_INDEX, Header, TableFile
from ps_tools.formats.hints import Hints
from ps_tools.formats.source import Listing

_BUFFER_BYTES = 8 * limits.MIB
"""Shared among a file's columns. With buffers, not even a row group has to fit in memory."""


def list_parquet(paths: list[Path], root: Path, hints: Hints) -> Listing:
    name = re.sub(r"(?i)\.parquet$", "", root.resolve().name)
    return list_tables(_in_order(paths, root), root, name, hints, "Parquet")


class ParquetFile(TableFile):
    partition: dict[str, pa.Scalar]

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.partition = {}
        with self._opened() as file:
            self.count = file.metadata.num_rows
            self.manifest = (file.schema_arrow.metadata or {}).get(manifest.KEY.encode())

    def header(self) -> Header:
        with self._opened() as file:
            return self._header(file.schema_arrow)

    def schema(self) -> pa.Schema:
        """The schema of the stored columns, without partition keys or a range index."""
        with self._opened() as file:
            return file.schema_arrow

    def read(self, names: Collection[str], most: int) -> Iterator[Cells]:
        if not self.count:
            return
        with self._opened(len(names) or 1) as file:
            header, in_file = self._header(schema := file.schema_arrow), schema.names
            for name in names:
                self._check(name, header, in_file.count(name))
            stored, start = set(names).intersection(in_file), 0
            for batch in file.iter_batches(most, columns=sorted(stored), use_threads=False):
                columns = dict(zip(batch.schema.names, batch.columns, strict=True))
                for name in set(names) - stored:
                    if name in header.ranges:
                        span = header.ranges[name][start : start + len(batch)]
                        columns[name] = pa.array(span.start + span.step * np.arange(len(span)))
                    else:
                        columns[name] = pa.repeat(self.partition[name], len(batch))
                yield Cells(columns, self.path, np.arange(start, start + len(batch)))
                start += len(batch)
            if start != self.count:  # PyArrow stops without a word at some damaged pages
                raise pa.ArrowInvalid(f"it gives {start:,} of its {self.count:,} rows")

    def _check(self, name: str, header: Header, times_stored: int) -> None:
        if name not in header.types or times_stored > 1:
            raise InvalidInputError(
                f"{str(self.path)!r} has {times_stored} columns named {name!r}; give each part of "
                "a table one, and import other tables apart"
            )
        if name in header.ranges and len(header.ranges[name]) != self.count:
            raise InvalidInputError(
                f"{str(self.path)!r} has lost its pandas index {name!r}, which was kept as a range "
                f"of {len(header.ranges[name]):,} and not with its {self.count:,} rows; write it "
                "again after reset_index()"
            )

    def _header(self, schema: pa.Schema) -> Header:
        types = {field.name: plain_type(field.type) for field in schema}
        index, ranges = _pandas_index(schema)
        if len(ranges.get(UNNAMED_INDEX, ())) != self.count:
            ranges.pop(UNNAMED_INDEX, None)  # which says nothing about these rows
        ranges = {name: span for name, span in ranges.items() if name not in types}
        types |= dict.fromkeys(ranges, pa.int64())
        for key, value in self.partition.items():
            types.setdefault(key, value.type)
        return Header(types, [name for name in index if name in types], ranges)

    @contextmanager
    def _opened(self, columns: int = 1) -> Iterator[pq.ParquetFile]:
        # An open file, since PyArrow would take some paths for the addresses of remote stores.
        with self.path.open("rb") as file:
            try:
                yield pq.ParquetFile(
                    file,
                    buffer_size=min(_BUFFER_BYTES // columns, limits.MIB),
                    pre_buffer=False,
                    page_checksum_verification=True,
                )
            except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
                raise InvalidInputError(
                    f"cannot read {str(self.path)!r} as Parquet ({str(error).strip()}); fetch or "
                    "write it again"
                ) from None


def _in_order(paths: list[Path], root: Path) -> list[ParquetFile]:
    """The files in the order of their Hive partitions' values, so that day=10 follows day=9."""
    files = [ParquetFile(path) for path in paths]
    folders = [path.relative_to(root).parent for path in paths]
    if stray := next((name for f in folders for name in f.parts if "=" not in name), None):
        raise InvalidInputError(
            f"{str(root)!r} has Parquet files in the folder {stray!r}, which is no partition "
            "such as day=2; import that folder on its own, or put its parts beside the others"
        )
    if not any(folder.parts for folder in folders):
        return files
    names, form = [str(path.absolute()) for path in paths], ds.ParquetFileFormat()
    options = ds.FileSystemFactoryOptions(str(root.absolute()), ds.HivePartitioning.discover())
    factory = ds.FileSystemDatasetFactory(LocalFileSystem(), names, form, options)
    keys = factory.inspect_schemas()[-1]  # the files' own schemas come first
    hive = ds.HivePartitioning(keys)
    table = pa.Table.from_pylist(
        [ds.get_partition_keys(hive.parse(f"{f}/")) for f in folders], keys
    )
    for place, name in enumerate(keys.names):
        with suppress(pa.ArrowInvalid):  # Arrow leaves integers of over 32 bits as text.
            table = table.set_column(place, name, table[name].cast(pa.int64()))
    for place, file in enumerate(files):
        file.partition = {name: table[name][place] for name in keys.names}
    order = pc.sort_indices(table, [(name, "ascending") for name in keys.names])
    return [files[place] for place in order.to_pylist()]


def _pandas_index(schema: pa.Schema) -> tuple[list[str], dict[str, range]]:
    try:
        levels = (schema.pandas_metadata or {}).get("index_columns", [])
        ranges = {
            str(level["name"] or UNNAMED_INDEX): range(level["start"], level["stop"], level["step"])
            for level in levels
            if not isinstance(level, str)
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise pa.ArrowInvalid(f"its pandas metadata is damaged: {error!r}") from None
    return [*(level for level in levels if isinstance(level, str)), *ranges], ranges
