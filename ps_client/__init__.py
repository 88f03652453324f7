"""Read, write and follow the tables on a ps-server. Start with `Client`.

Beside `client` are what it hands out (`writer`, `subscription`, `snapshots`, `labels`) and what it
stands on (`connection`, `credentials`). Its folders:

    reading/     lookups and scans: split by shard on the way out, put in order on the way back
    sending/     what is behind a `Writer`: a queue and a link for each shard
    inspect/     the `ps-inspect` command, and all that it prints
    _analysis/   what that works out from rows: histograms, rankings and differences
    _transfer/   whole tables between servers, files and backups
"""

import ps_core  # noqa: F401 - sets gRPC's environment, which must come before its import
from ps_client import errors, events
from ps_client.client import Client
from ps_client.credentials import Credentials
from ps_client.labels import LabelInfo
from ps_client.reading.results import Lookup, Pooled
from ps_client.snapshots import SnapshotInfo
from ps_client.source import RowSource
from ps_client.subscription import Subscription
from ps_client.writer import Writer, WriterStats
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
    "errors",
    "events",
]
