"""Comparing a source with what a client's fleet holds."""

from collections.abc import Iterator

from ps_client.client import Client
from ps_client.row_source import RowSource
from ps_core.arrays import Ids


def differing_ids(client: Client, source: RowSource, *, state: bool = False) -> Iterator[Ids]:
    """Yield the ids in the source's range whose rows differ, or that only one side has.

    Equal tables cost 24 bytes for each 256 rows, and a range that differs 16 bytes a row. Neither
    side should change meanwhile.
    """
    selection = client._selection(source.schema.name, source.columns, state, None)
    for _, differing in client._reader.digests().compare(selection, source, source.id_range):
        yield from differing
