"""`Replicator`: puts versions of a model on some shards, with their identity, by what differs.

Unlike `loader.load`, this is no run and no edit: the shards end up as if they had been there when
the source was written. `CopySession` in service.proto has the protocol.
"""

import uuid
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ps_client.ahead import map_ahead
from ps_client.client import Client
from ps_client.connection import LONG_CALL_SECONDS
from ps_client.sources.source import Meter, Source, UnknownChangesError
from ps_core import limits, wire
from ps_core.arrays import MAX_ID, MIN_ID, NO_IDS, Ids, is_among
from ps_core.batch import RowBatch
from ps_core.digest import Hashes, hashes_with_steps
from ps_core.schema import Columns
from ps_core.v1 import data_pb2
from ps_core.v1 import service_pb2 as rpc

_CALLS_IN_FLIGHT = 4

_Share = tuple[int, RowBatch]
"""The index of a shard, and rows or deletes for it."""


@dataclass
class Replicator:
    client: Client
    meter: Meter
    recovering: bool = False
    """The model is at home on the client's fleet. Otherwise it is a mirror there, or arriving."""
    rows_sent: int = 0
    """Deletes count as rows here."""

    def send(self, source: Source, shards: Collection[int], *, aside: bool = False) -> "Delivery":
        """Make these shards' rows equal the source's. The result's `end` must follow.

        A shard gets the rows that the source knows to have changed since the shard's last copy. If
        either does not know that, the whole table is read, and compared by hashes.
        """
        source = source.with_key_tables()
        delivery = Delivery(self.client, source, shards, aside)
        begun = delivery.begin(self.recovering)
        advance = self.meter(f"Sending rows of {source.snapshot or 'the live model'}", 0)
        for table in source.tables:
            store, shares = partial(delivery.store, table), delivery.shares(table, begun)
            for count in map_ahead(store, shares, _CALLS_IN_FLIGHT):
                self.rows_sent += count
                advance(count)
        return delivery

    def set_history(self, requests: Mapping[int, rpc.CopyHistoryRequest]) -> None:
        """Send each request to the shard whose index is its key."""
        connection = self.client._connection
        fleet = connection.fleet

        def tell(index: int) -> None:
            requests[index].model = connection.model
            fleet.shards[index].call("CopyHistory", requests[index], connection.timeout)

        fleet.each(tell, requests)


class Delivery:
    """One version of a model, on its way to some shards."""

    def __init__(
        self, client: Client, source: Source, shards: Collection[int], aside: bool
    ) -> None:
        self._client, self._source, self._shards = client, source, sorted(shards)
        self._fleet = client._connection.fleet
        self._session = rpc.CopySession(model=client.model, id=uuid.uuid4().hex, aside=aside)
        self._tables = [
            data_pb2.Table(
                schema=wire.encode_schema(table.schema),
                progress=wire.encode_progress(table.progress),
                loading=table.loading,
                leftover=table.leftover,
            )
            for table in source.tables.values()
        ]

    def begin(self, recovering: bool) -> dict[int, rpc.BeginCopyResponse]:
        request = rpc.BeginCopyRequest(
            session=self._session, tables=self._tables, recovering=recovering
        )
        return dict(zip(self._shards, self._call_all("BeginCopy", request), strict=True))

    def end(self, request: rpc.EndCopyRequest) -> None:
        """The request says what becomes of the rows. This adds what the source knows of them."""
        source = self._source
        request.session.CopyFrom(self._session)
        request.tables.extend(self._tables)
        request.edited.extend(source.edited)
        if source.info:
            request.holds = source.info.id
            request.cursors.extend(filter(None, [source.cursor]))
        self._call_all("EndCopy", request, LONG_CALL_SECONDS)

    def shares(self, table: str, begun: Mapping[int, rpc.BeginCopyResponse]) -> Iterator[_Share]:
        """What each shard lacks of a table. Shards that stand alike share one read of it."""
        source, empty = self._source, []
        by_cursors: defaultdict[tuple[str, ...], list[int]] = defaultdict(list)
        for index, answer in begun.items():
            if table in answer.empty_tables:
                empty.append(index)
            elif not source.info or answer.holds != source.info.id:
                # No row is newer than the live model, so there the earliest cursor covers all.
                by_cursors[tuple(answer.cursors[: None if source.info else 1])].append(index)
        if empty:
            yield from self._split(source.changes(table), empty)
        unknown = by_cursors.pop((), [])
        for cursors, shards in by_cursors.items():
            try:
                for cursor in dict.fromkeys(cursors):
                    yield from self._split(source.changes(table, cursor), shards)
            except UnknownChangesError:
                unknown += shards
        if unknown:
            yield from self._differences(table, unknown)

    def store(self, table: str, share: _Share) -> int:
        """Send a shard its share, and return how many rows and deletes that has."""
        (shard, batch), slices = share, self._source.slices(table)
        most = max(limits.BATCH_BYTES // slices.schema.row_bytes, 1)
        calls = [list(slices.split(piece)) for piece in batch.take(slice(None)).pieces(most)]
        for start in range(0, len(batch.deleted), most):
            deleted = batch.deleted[start : start + most]
            calls.append([replace(RowBatch.empty(slices.schema), deleted=deleted)])
        for batches in calls:
            request = rpc.CopyRowsRequest(session=self._session, table=table)
            for each in batches:
                wire.encode_rows(each, request.rows.add())
            self._call(shard, "CopyRows", request)
        return len(batch) + len(batch.deleted)

    def _split(self, batches: Iterator[RowBatch], shards: Sequence[int]) -> Iterator[_Share]:
        split = self._fleet.placement.split
        for batch in batches:
            rows, deleted = split(batch.ids), split(batch.deleted)
            for index in shards:
                yield index, batch.take(rows[index], batch.deleted[deleted[index]])

    def _differences(self, table: str, shards: Sequence[int]) -> Iterator[_Share]:
        """The source's rows whose hashes a shard lacks, and deletes for the shard's other rows."""
        first, nothing = MIN_ID, RowBatch.empty(self._source.tables[table])
        for batch in filter(len, self._source.changes(table)):
            last = int(batch.ids[-1])
            for index, share in self._split(iter([batch]), shards):
                yield from self._compare(table, index, share, first, last)
            first = last + 1
        for index in shards if first <= MAX_ID else ():
            yield from self._compare(table, index, nothing, first, MAX_ID)

    def _compare(
        self, table: str, shard: int, ours: RowBatch, first: int, last: int
    ) -> Iterator[_Share]:
        slices, differs = self._source.slices(table), np.zeros(len(ours), bool)
        for columns in slices.columns:
            same = np.zeros(len(ours), bool)
            hashes = hashes_with_steps(slices.take(ours, columns) if len(ours) else ours)
            for ids, theirs in self._hashes(shard, table, columns, first, last):
                shared = is_among(ids, ours.ids)
                positions = np.searchsorted(ours.ids, ids[shared])
                same[positions] = hashes[positions] == theirs[shared]
                if columns[0] == 0 and not shared.all():
                    yield shard, ours.take(slice(0), ids[~shared])
            differs |= ~same
        yield shard, ours.take(differs, NO_IDS)

    def _hashes(
        self, shard: int, table: str, columns: Columns, first: int, last: int
    ) -> Iterator[tuple[Ids, Hashes]]:
        request = rpc.DigestRequest(
            selection=self._client._selection(table, columns, True, None),
            last=last,
            each_row=True,
            with_steps=True,
            aside=self._session.aside,
        )
        while True:
            request.starts = np.int64(first).tobytes()
            answer = self._call(shard, "Digest", request)
            yield np.frombuffer(answer.ids, np.int64), np.frombuffer(answer.hashes, np.uint64)
            if not answer.HasField("next"):
                return
            first = answer.next

    def _call_all(self, method: str, request: Any, patience: float | None = None) -> list[Any]:
        return self._fleet.each(lambda i: self._call(i, method, request, patience), self._shards)

    def _call(self, shard: int, method: str, request: Any, patience: float | None = None) -> Any:
        timeout = self._client._connection.timeout
        return self._fleet.shards[shard].call(method, request, timeout, patience)
