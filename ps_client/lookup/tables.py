"""Reads of one table: digests, and lookups of columns, of state or by raw id."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ps_client.connection import Connection, Endpoint
from ps_client.digests import Digests
from ps_client.lookup.results import Lookup
from ps_core import limits, wire
from ps_core.arrays import NO_IDS, Array, Ids
from ps_core.batch import RowBatch
from ps_core.errors import NotReadyError
from ps_core.schema import NO_RAW_ID, TableInfo
from ps_core.v1 import data_pb2
from ps_core.v1 import service_pb2 as rpc

_GET_BYTES = 4 * limits.MIB
_FIRST_GET_IDS = 16
"""Few enough for a table of any width."""
_KNOWN_TABLES = 4096


class TableReader:
    """Looks up rows by GetEmbeddings, which has options that Lookup lacks. Thread-safe."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._ids_per_call: dict[tuple[str, str], int] = {}

    def get(self, selection: rpc.Selection, ids: Ids, by_raw_id: bool) -> Lookup:
        fleet = self._connection.fleet
        everyone = np.arange(len(ids))
        shares = [everyone] * len(fleet.shards) if by_raw_id else fleet.placement.split(ids)
        jobs = [(shard, everyone[share]) for shard, share in zip(fleet.shards, shares, strict=True)]
        jobs = [job for job in jobs if len(job[1])] or jobs[:1]
        answers = fleet.each(lambda job: list(self._get(selection, ids, by_raw_id, *job)), jobs)
        table = wire.decode_table(*(calls[-1][0] for calls in answers))
        for calls in answers:
            _check_unchanged(calls[0][0], calls[-1][0])
        parts = [call[1:] for calls in answers for call in calls]
        (positions, first), snapshot = parts[0], selection.snapshot or None
        if len(parts) == 1 and len(positions) == len(ids):
            first = replace(first, rows=first.rows.copy())
            found = np.ones(len(ids), bool)
            return Lookup(**vars(first), found=found, table=table, snapshot=snapshot)

        def blank(like: Array, value: int = 0) -> Array:
            return np.full((len(ids), *like.shape[1:]), value, like.dtype)

        result = Lookup(
            ids.copy(),
            blank(first.rows),
            blank(first.steps, -1),
            {name: blank(values) for name, values in first.state.items()},
            blank(NO_IDS, NO_RAW_ID) if table.raw_ids else None,
            column=first.column,
            found=np.zeros(len(ids), bool),
            table=table,
            snapshot=snapshot,
        )
        for positions, batch in parts:
            if by_raw_id:  # an id that has just moved may be on two shards for a moment
                newer = batch.steps > result.steps[positions]
                positions, batch = positions[newer], batch.take(newer)
            result.found[positions] = True
            result.ids[positions], result.rows[positions] = batch.ids, batch.rows
            result.steps[positions] = batch.steps
            for name, values in batch.state.items():
                result.state[name][positions] = values
            if result.raw_ids is not None and batch.raw_ids is not None:
                result.raw_ids[positions] = batch.raw_ids
        return result

    def _get(
        self, selection: rpc.Selection, ids: Ids, by_raw_id: bool, shard: Endpoint, positions: Ids
    ) -> Iterator[tuple[data_pb2.Table, Ids, RowBatch]]:
        key = (selection.table, selection.snapshot)
        while True:
            count = self._ids_per_call.pop(key, _FIRST_GET_IDS)  # forgotten if the call fails
            asked, positions = positions[:count], positions[count:]
            request = rpc.GetEmbeddingsRequest(
                selection=selection, ids=ids[asked].tobytes(), by_raw_id=by_raw_id
            )
            answer = shard.call("GetEmbeddings", request, self._connection.timeout)
            if len(self._ids_per_call) >= _KNOWN_TABLES:
                self._ids_per_call.clear()
            if count == _FIRST_GET_IDS:
                count = _GET_BYTES // wire.decode_schema(answer.table.schema).row_bytes
            self._ids_per_call[key] = count
            yield (
                answer.table,
                asked[np.frombuffer(answer.found, bool)],
                wire.decode_rows(answer.rows),
            )
            if not len(positions):
                return

    def digests(self) -> Digests:
        fleet = self._connection.fleet
        return Digests(fleet.shards, self._connection.timeout, fleet.each)


def decode_tables(answers: Sequence[rpc.ListTablesResponse]) -> list[TableInfo]:
    """From one answer of each shard, in order of name. A table that a shard lacks is loading."""
    by_name: dict[str, list[data_pb2.Table]] = {}
    for answer in answers:
        for table in answer.tables:
            by_name.setdefault(table.schema.name, []).append(table)
    for parts in by_name.values():
        parts += [data_pb2.Table(loading=True)] * (len(answers) - len(parts))
    return [wire.decode_table(*by_name[name]) for name in sorted(by_name)]


def table_changed(name: str) -> NotReadyError:
    return NotReadyError(
        f"table {name!r} was re-created or rolled back during the read; read again"
    )


def _check_unchanged(before: data_pb2.Table, after: data_pb2.Table) -> None:
    if before.id != after.id:
        raise table_changed(after.schema.name)
