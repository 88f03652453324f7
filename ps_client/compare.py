"""Comparing a source with what a client's fleet holds."""

from collections.abc import Iterator

from ps_client.client import Client
from ps_client.digests import Digests
from ps_client.row_source import RowSource
from ps_core.arrays import Ids


def differing_ids(
    client: Client, source: RowSource, *, state: bool = False, snapshot: str | None = None
) -> Iterator[Ids]:
    """Yield the ids in the source's range whose rows differ, or that only one side has.

    Equal tables cost 24 bytes for each 256 rows, and a range that differs 16 bytes a row. Neither
    side should change meanwhile.
    """
    selection = client._selection(source.schema.name, source.columns, state, snapshot)
    fleet = client._connection.fleet
    digests = Digests(fleet.shards, client._connection.timeout, fleet.each)
    for _, differing in digests.compare(selection, source, source.id_range):
        yield from differing
