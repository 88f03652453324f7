"""Read, write and follow the tables on a ps-server. Start with `Client`.

Beside these are `aio`, which has the lookups for asyncio, `subscription` and `credentials`.

    client/      `Client`, which hands each call to one of the others
    connection/  what all calls stand on: channels, retries, and finding a model's fleet
    lookup/      lookups and scans: split by shard on the way out, put in order on the way back
    writer/      `Writer`, with a queue and a link for each shard
    snapshots/   a model's history across the fleet: snapshots, labels, retention and leases
    sources/     one reader for any copy of a model, and one loader of that into a fleet
    backup/      snapshots in a bucket or a folder
"""

import ps_core  # noqa: F401 - sets gRPC's environment, which must come before its import
from ps_client import aio, errors, events
from ps_client.client import Client
from ps_client.credentials import Credentials
from ps_client.lookup.results import Lookup, Pooled
from ps_client.row_source import RowSource
from ps_client.snapshots.history import LabelInfo, SnapshotInfo
from ps_client.snapshots.models import ModelInfo
from ps_client.subscription import Subscription
from ps_client.writer.writer import Writer, WriterStats
from ps_core.batch import RowBatch
from ps_core.digest import IdRange
from ps_core.placement import Placement
from ps_core.schema import Progress, StateField, TableInfo, TableSchema

__all__ = [
    "Client",
    "Credentials",
    "IdRange",
    "LabelInfo",
    "Lookup",
    "ModelInfo",
    "Placement",
    "Pooled",
    "Progress",
    "RowBatch",
    "RowSource",
    "SnapshotInfo",
    "StateField",
    "Subscription",
    "TableInfo",
    "TableSchema",
    "Writer",
    "WriterStats",
    "aio",
    "errors",
    "events",
]
