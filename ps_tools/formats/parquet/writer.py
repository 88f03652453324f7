"""`Contents` as Parquet files."""

import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ps_client.backup.arrow import to_arrow
from ps_client.sources.contents import Contents, TableRows
from ps_core import limits
from ps_core.batch import RowBatch
from ps_core.schema import Progress
from ps_tools.formats import manifest
from ps_tools.formats.manifest import Manifest

_GROUP_BYTES = 16 * limits.MIB


def write_parquet(contents: Contents, path: Path) -> None:
    """Into `path` if that is a folder, and else to it."""
    for number, table in enumerate(contents.tables):
        # The number keeps apart names that differ only in what a file name cannot hold.
        name = f"{number:04}-{re.sub(r'[^A-Za-z0-9_.-]', '_', table.schema.name)[-100:]}.parquet"
        _write_table(table, contents.progress, path / name if path.is_dir() else path)


def _write_table(table: TableRows, progress: Progress, path: Path) -> None:
    metadata = {manifest.KEY: Manifest([table.schema], progress).encode()}
    schema = to_arrow(RowBatch.empty(table.schema)).schema.with_metadata(metadata)
    # An open file, since PyArrow would take some paths for the addresses of remote stores.
    with (
        path.open("wb") as file,
        pq.ParquetWriter(file, schema, use_dictionary=False, write_page_checksum=True) as writer,
    ):
        group: list[pa.RecordBatch] = []
        for batch in table.batches():
            group.append(to_arrow(batch))
            if sum(each.nbytes for each in group) >= _GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group, schema))
                group.clear()
        if group:
            writer.write_table(pa.Table.from_batches(group, schema))
