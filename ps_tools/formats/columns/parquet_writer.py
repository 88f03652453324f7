"""A source's tables as Parquet files."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ps_client.backup.arrow import to_arrow
from ps_client.sources.source import Source, metered
from ps_client.text_keys import KeyReader
from ps_core import limits
from ps_core.batch import RowBatch
from ps_tools.formats import manifest
from ps_tools.formats.manifest import Manifest

_KEY = "key"
_GROUP_BYTES = 16 * limits.MIB


def write_parquet(source: Source, path: Path, advance: Callable[[int], None]) -> None:
    """Write a file for each table if `path` is a folder, or else the one table to `path`."""
    for number, table in enumerate(source.tables.values()):
        # The number keeps apart names that differ only in what a file name cannot hold.
        name = f"{number:04}-{re.sub(r'[^A-Za-z0-9_.-]', '_', table.name)[-100:]}.parquet"
        keys = source.key_reader(table.name) if source.has_keys(table.name) else None
        about = Manifest([table.schema], source.progress, key_column=_KEY if keys else None)
        _write_table(
            about,
            metered(source.rows(table.name), advance),
            keys,
            path / name if path.is_dir() else path,
        )


def _write_table(
    about: Manifest, batches: Iterator[RowBatch], keys: KeyReader | None, path: Path
) -> None:
    def columns(batch: RowBatch) -> pa.RecordBatch:
        if keys is None:
            return to_arrow(batch)
        return to_arrow(batch).add_column(1, _KEY, pa.array(keys.keys_of(batch.ids), pa.string()))

    metadata = {manifest.KEY: about.encode()}
    schema = columns(RowBatch.empty(about.schemas[0])).schema.with_metadata(metadata)
    # An open file, since PyArrow would take some paths for the addresses of remote stores.
    with (
        path.open("wb") as file,
        pq.ParquetWriter(file, schema, use_dictionary=False, write_page_checksum=True) as writer,
    ):
        group: list[pa.RecordBatch] = []
        for batch in batches:
            group.append(columns(batch))
            if sum(each.nbytes for each in group) >= _GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group, schema))
                group.clear()
        if group:
            writer.write_table(pa.Table.from_batches(group, schema))
