"""The methods of `Client` that read tables and rows, live or at a snapshot or a label."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial, wraps
from typing import Any, Literal, TypeVar, cast

from ps_client import text_keys
from ps_client.connection import Connection
from ps_client.connection.waiting import complete, in_place
from ps_client.lookup.blocking import BlockingTransport
from ps_client.lookup.lookups import Lookups
from ps_client.lookup.results import Lookup, Pooled
from ps_client.lookup.tables import TableReader, decode_tables
from ps_client.scans import scan_tables
from ps_client.snapshots import labels
from ps_client.snapshots.failover import Failover
from ps_client.snapshots.leases import leased
from ps_client.subscription import Subscription
from ps_core import limits, names, wire
from ps_core.arrays import as_ids, id_bounds
from ps_core.batch import RowBatch
from ps_core.digest import IdRange
from ps_core.errors import InvalidInputError
from ps_core.quantize import Encoding
from ps_core.schema import Columns, Progress, TableInfo
from ps_core.v1 import data_pb2
from ps_core.v1 import service_pb2 as rpc

_Result = TypeVar("_Result")
_Method = TypeVar("_Method", bound=Callable[..., Any])


def _failing_over(method: _Method) -> _Method:
    """Repeat the read if the model moves. A read of a snapshot or a label may use the fallback."""

    @wraps(method)
    def call(self: "Reads", *arguments: Any, **options: Any) -> Any:
        def work(client: "Reads") -> Any:
            return client._connection.following(lambda: method(client, *arguments, **options))

        snapshot, label = options.get("snapshot"), options.get("label")
        if self._failover and (snapshot or label):
            return self._failover.read_blocking(work, snapshot, label)
        return work(self)

    return cast(_Method, call)


class Reads:
    """The base of `Client`, which gives it a connection through `_use`."""

    model: str
    _failover: "Failover[Reads] | None"

    def _use(self, connection: Connection) -> None:
        self._connection, self.model = connection, connection.model
        self._failover = None
        self._reader = TableReader(self._connection)
        self._lookups = Lookups(self._connection, BlockingTransport())
        self._subscriptions: weakref.WeakSet[Subscription] = weakref.WeakSet()

    @_failing_over
    def tables(self, *, snapshot: str | None = None, label: str | None = None) -> list[TableInfo]:
        """The model's tables, in order of name. A table that some shard lacks counts as loading."""
        if label is not None:
            return self._at_label(label, snapshot, lambda name: self.tables(snapshot=name))
        request = rpc.ListTablesRequest(model=self.model, snapshot=snapshot)
        return decode_tables(self._connection.ask_all("ListTables", request))

    def table(
        self, name: str, *, snapshot: str | None = None, label: str | None = None
    ) -> TableInfo:
        """One table, by its name or a unique dotted suffix. Raises `NotFoundError` if absent."""
        tables = {table.name: table for table in self.tables(snapshot=snapshot, label=label)}
        return tables[names.resolve(name, tables, self.model)]

    def progress(self, tables: Iterable[str] | None = None) -> Progress:
        """How far the newest run has come in these tables, or in all that are not leftovers."""
        found = {table.name: table for table in self.tables()}
        if tables is None:
            return Progress.of_tables(each.progress for each in found.values() if not each.leftover)
        wanted = (names.resolve(name, found, self.model) for name in tables)
        return Progress.of_tables(found[name].progress for name in wanted)

    @_failing_over
    def get(
        self,
        table: str,
        ids: Any = None,
        *,
        keys: Iterable[str] | None = None,
        columns: Columns | None = None,
        state: bool = False,
        by_raw_id: bool = False,
        snapshot: str | None = None,
        label: str | None = None,
    ) -> Lookup:
        """Look up ids, or text `keys`, in one table. The rows come in the order asked.

        An id without a row gets zeros, and is False in the result's `found`. `columns` is the
        `(start, stop)` of a slice of each row, and `state` adds the rows' optimizer state. With
        `by_raw_id`, `ids` are those from before a collision module mapped them to rows. By key or
        by raw id, the result's `ids` are the rows' own.
        """
        if keys is not None or ids is None:
            if ids is not None or keys is None or by_raw_id:
                raise InvalidInputError("give one of ids, raw ids and keys")

            def rows(found: dict[str, Any], at: str | None) -> dict[str, Lookup]:
                return {
                    table: self.get(table, found[table], columns=columns, state=state, snapshot=at)
                }

            return self._by_keys({table: keys}, rows, snapshot, label)[table]
        if columns is None and not state and not by_raw_id:
            wanted = {names.check_name(table, "table"): ids}
            return complete(self._lookups.get_many(wanted, "exact", snapshot, label))[table]
        if label is not None:
            get = partial(self.get, table, ids, columns=columns, state=state, by_raw_id=by_raw_id)
            return self._at_label(label, snapshot, lambda name: get(snapshot=name))
        selection = self._selection(table, columns, state, snapshot)
        return self._reader.get(selection, as_ids(ids), by_raw_id)

    @_failing_over
    def get_many(
        self,
        ids: Mapping[str, Any] | None = None,
        *,
        keys: Mapping[str, Iterable[str]] | None = None,
        encoding: Encoding = "exact",
        snapshot: str | None = None,
        label: str | None = None,
    ) -> dict[str, Lookup]:
        """Look up ids by table, in one call to each shard. The result has the same keys.

        With an `encoding`, `rows` are in that form, and `decoded()` gives them as float32.
        `keys` has text keys for further tables, which take three more calls a table to resolve.
        """
        if keys is None and ids is not None:
            return complete(self._lookups.get_many(ids, encoding, snapshot, label))
        if keys is None or keys.keys() & (ids or {}).keys():
            raise InvalidInputError("give each table either ids or keys")

        def rows(found: dict[str, Any], at: str | None) -> dict[str, Lookup]:
            return complete(self._lookups.get_many({**(ids or {}), **found}, encoding, at, None))

        return self._by_keys(keys, rows, snapshot, label)

    @_failing_over
    def get_keys(
        self, table: str, ids: Any, *, snapshot: str | None = None, label: str | None = None
    ) -> list[str | None]:
        """The text key of each id, or None where it has none."""
        if label is not None:
            return self._at_label(
                label, snapshot, lambda at: self.get_keys(table, ids, snapshot=at)
            )
        return self._keys_at(snapshot).keys_of(table, as_ids(ids))

    @_failing_over
    def pool(
        self,
        bags: Mapping[str, Sequence[Any]],
        *,
        mode: Literal["sum", "mean"] = "sum",
        include_last_offset: bool = False,
        encoding: Encoding = "exact",
        snapshot: str | None = None,
        label: str | None = None,
    ) -> Pooled:
        """Have the shards add up bags of rows. Each table gets a float32 row for each bag.

        Give `(ids, offsets)` or `(ids, offsets, weights)` by table, as to `nn.EmbeddingBag`: a bag
        begins at each offset, but with `include_last_offset` the last one is the end, as in
        TorchRec. An id without a row counts as zeros, and is in the result's `missing`.
        `encoding` is the form in which the sums travel.
        """
        return complete(
            self._lookups.pool(bags, mode, include_last_offset, encoding, snapshot, label)
        )

    def scan(
        self,
        table: str,
        *,
        first: int | None = None,
        last: int | None = None,
        columns: Columns | None = None,
        state: bool = False,
        snapshot: str | None = None,
        label: str | None = None,
    ) -> Iterator[RowBatch]:
        """All rows from id `first` to `last`, inclusive and ascending, in bounded batches."""
        scope = IdRange(*id_bounds(first, last))
        names.check_snapshot_or_label(snapshot, label)
        name: str | None
        if self._failover and (snapshot or label):
            connection, name = self._failover.locate(snapshot, label)
        else:
            connection, name = self._connection, self._snapshot_name(snapshot, label)
        selection = self._selection(table, columns, state, name)

        def batches() -> Iterator[RowBatch]:
            with leased(connection, name) if name else nullcontext():
                scan = rpc.ScanRequest(selection=selection, first=scope.first, last=scope.last)
                for _, batch in scan_tables(connection, [scan]):
                    yield batch.copy()  # the caller's to change

        return batches()

    @_failing_over
    def count(
        self,
        table: str,
        *,
        first: int | None = None,
        last: int | None = None,
        snapshot: str | None = None,
        label: str | None = None,
    ) -> int:
        """How many rows `scan` would give. The servers read them all to tell."""
        scope = IdRange(*id_bounds(first, last))
        selection = self._selection(table, None, False, self._snapshot_name(snapshot, label))
        return self._reader.digests().count(selection, scope)

    def subscribe(
        self,
        tables: Iterable[str] | None = None,
        cursor: str | None = None,
        *,
        encoding: Encoding = "exact",
        copy: bool = False,
        changes_only: Iterable[str] = (),
        name: str = "",
        snapshot: str | None = None,
        label: str | None = None,
        table_changes: bool = False,
    ) -> Subscription:
        """Follow tables: a full copy unless `cursor` can resume, and then every change.

        `copy` asks for a full copy even so. Of tables in `changes_only`, copies hold no rows.
        `name` shows in the server's stats. `table_changes` asks for `TableChanged` events.

        With `snapshot`, or the one that `label` points at now, the changes lead from the cursor to
        that snapshot, forwards or back, and no further. It does not expire while this is open.
        """
        wanted = _table_names(() if tables is None else tables)
        if tables is not None and not wanted:
            raise InvalidInputError("name at least one table, or pass None for all")
        request = rpc.SubscribeRequest(
            model=self.model,
            tables=wanted,
            encoding=wire.encode_encoding(encoding),
            copy=copy,
            changes_only=_table_names(changes_only),
            name=name,
            snapshot=self._snapshot_name(snapshot, label),
            table_changes=table_changes,
        )
        subscription = Subscription(self._connection, request, cursor)
        self._subscriptions.add(subscription)
        return subscription

    def _snapshot_name(self, snapshot: str | None, label: str | None) -> str | None:
        """The snapshot to read, if any. Resolving a label once keeps a long read to one."""
        names.check_snapshot_or_label(snapshot, label)
        return snapshot if label is None else labels.resolve(self._connection, label).name

    def _at_label(
        self, label: str, snapshot: str | None, read: Callable[[str | None], _Result]
    ) -> _Result:
        names.check_snapshot_or_label(snapshot, label)
        return complete(
            labels.read_at(self._connection, label, lambda s: in_place(partial(read, s)), in_place)
        )

    def _keys_at(self, snapshot: str | None) -> text_keys.KeyLookups:
        return text_keys.KeyLookups(partial(self.get_many, snapshot=snapshot))

    def _by_keys(
        self,
        keys: Mapping[str, Iterable[str]],
        rows: Callable[[dict[str, Any], str | None], dict[str, Lookup]],
        snapshot: str | None,
        label: str | None,
    ) -> dict[str, Lookup]:
        """The keys and the rows are of one snapshot, even if the label moves."""
        keys = {
            table: list(each) if isinstance(each, Iterator) else each
            for table, each in keys.items()
        }

        def read(at: str | None) -> dict[str, Lookup]:
            return self._keys_at(at).look_up(keys, lambda found: rows(found, at))

        return read(snapshot) if label is None else self._at_label(label, snapshot, read)

    def _selection(
        self, table: str, columns: Columns | None, state: bool, snapshot: str | None
    ) -> rpc.Selection:
        if columns is not None and not 0 <= columns[0] < columns[1] <= limits.DIM:
            raise InvalidInputError(f"columns are (start, stop) within a row, not {columns}")
        return rpc.Selection(
            model=self.model,
            table=names.check_name(table, "table"),
            snapshot=None if snapshot is None else names.check_name(snapshot, "snapshot"),
            columns=columns and data_pb2.Columns(start=columns[0], stop=columns[1]),
            with_state=state,
        )


def _table_names(tables: Iterable[str]) -> list[str]:
    return [names.check_name(n, "table") for n in ([tables] if isinstance(tables, str) else tables)]
