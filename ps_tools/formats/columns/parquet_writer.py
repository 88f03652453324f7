"""A source's tables as Parquet files."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ps_client.backup.arrow import to_arrow
from ps_client.sources.source import Source, metered
from ps_core import limits
from ps_core.batch import RowBatch
from ps_tools.formats import manifest
from ps_tools.formats.manifest import Manifest

_GROUP_BYTES = 16 * limits.MIB


def write_parquet(source: Source, path: Path, advance: Callable[[int], None]) -> None:
    """Into `path` if that is a folder, and else to it."""
    for number, table in enumerate(source.tables.values()):
        # The number keeps apart names that differ only in what a file name cannot hold.
        name = f"{number:04}-{re.sub(r'[^A-Za-z0-9_.-]', '_', table.name)[-100:]}.parquet"
        about, batches = Manifest([table.schema], source.progress), source.rows(table.name)
        _write_table(about, metered(batches, advance), path / name if path.is_dir() else path)


def _write_table(about: Manifest, batches: Iterator[RowBatch], path: Path) -> None:
    metadata = {manifest.KEY: about.encode()}
    schema = to_arrow(RowBatch.empty(about.schemas[0])).schema.with_metadata(metadata)
    # An open file, since PyArrow would take some paths for the addresses of remote stores.
    with (
        path.open("wb") as file,
        pq.ParquetWriter(file, schema, use_dictionary=False, write_page_checksum=True) as writer,
    ):
        group: list[pa.RecordBatch] = []
        for batch in batches:
            group.append(to_arrow(batch))
            if sum(each.nbytes for each in group) >= _GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group, schema))
                group.clear()
        if group:
            writer.write_table(pa.Table.from_batches(group, schema))
