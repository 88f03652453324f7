"""`Client`: one model on a ps-server, or on a fleet of them."""

import copy
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial, wraps
from numbers import Real
from pathlib import Path
from typing import Any, Literal, Self, TypeVar, cast

from ps_client import text_keys
from ps_client.connection import Connection, resolve_address
from ps_client.connection.waiting import complete, in_place
from ps_client.credentials import Credentials, channel_credentials
from ps_client.lookup.blocking import BlockingTransport
from ps_client.lookup.lookups import Lookups
from ps_client.lookup.results import Lookup, Pooled
from ps_client.lookup.tables import TableReader, decode_tables
from ps_client.scans import scan_tables
from ps_client.snapshots import labels, models, operations
from ps_client.snapshots.failover import PATIENCE_SECONDS, Failover
from ps_client.snapshots.history import History, LabelInfo, SnapshotInfo
from ps_client.snapshots.leases import leased
from ps_client.snapshots.models import ModelInfo
from ps_client.snapshots.watermarks import compare_watermarks
from ps_client.stats import ShardStats, ask_for_stats
from ps_client.subscription import Subscription
from ps_client.writer.state import Bounds
from ps_client.writer.writer import Writer
from ps_core import limits, names, wire
from ps_core.arrays import as_ids, id_bounds, reuse_large_blocks
from ps_core.batch import RowBatch
from ps_core.digest import IdRange
from ps_core.errors import InvalidInputError, UnavailableError
from ps_core.placement import Placement
from ps_core.quantize import Encoding
from ps_core.schema import Columns, Progress, TableInfo, TableSchema
from ps_core.v1 import data_pb2
from ps_core.v1 import service_pb2 as rpc

_Result = TypeVar("_Result")

_Method = TypeVar("_Method", bound=Callable[..., Any])

_HOUR = 3600.0
_FALLBACK_SECONDS = 5.0


def _following(method: _Method) -> _Method:
    """The call follows its model to another fleet. A read of a snapshot or label may fail over."""

    @wraps(method)
    def call(self: "Client", *arguments: Any, **options: Any) -> Any:
        def work(client: "Client") -> Any:
            return client._connection.following(lambda: method(client, *arguments, **options))

        snapshot, label = options.get("snapshot"), options.get("label")
        if self._failover and (snapshot or label) and method.__name__ in _READS:
            return complete(
                self._failover.read(lambda c: in_place(partial(work, c)), in_place, snapshot, label)
            )
        return work(self)

    return cast(_Method, call)


_READS = {"tables", "get", "get_many", "pool", "scan", "count"}


class Client:
    """Thread-safe. It connects at its first call, and retries for `timeout` while a shard is away.

    Reads take any unique dotted suffix of a table's name. With `snapshot` they read that snapshot,
    and with `label` the one that it points at. Writes and destructive calls take the exact name.
    """

    _failover: "Failover[Client] | None"

    def __init__(
        self,
        address: str | None = None,
        model: str | None = None,
        *,
        credentials: Credentials | None = None,
        timeout: float = 30.0,
        fallback: str | None = None,
    ) -> None:
        """`address` is any one shard's, or several with commas between.

        `fallback`, by default PS_FALLBACK, is the address of a mirror. Reads of a label or of a
        snapshot go there while this fleet cannot answer them.
        """
        if not 0 < timeout <= 1e6:
            raise InvalidInputError(f"timeout must be a positive number of seconds, not {timeout}")
        self.address = resolve_address(address)
        if model is None:
            model = os.environ.get("PS_MODEL") or names.DEFAULT_MODEL
        self.model = names.check_name(model, "model")
        credentials = credentials or Credentials.from_env()
        channel_credentials(credentials)  # so that a missing file is reported now
        reuse_large_blocks()
        fallback = fallback or os.environ.get("PS_FALLBACK") or None
        fallback = fallback and resolve_address(fallback)
        connection = Connection(self.address, self.model, credentials, timeout, fallback)
        self._use(connection)
        if fallback:
            hasty = connection.another(min(timeout, PATIENCE_SECONDS))
            other = connection.apart(fallback, min(timeout, _FALLBACK_SECONDS))
            self._failover = Failover(*map(self._through, (connection, hasty, other)))

    def _through(self, connection: Connection) -> Self:
        """A client like this one that makes its calls through that connection."""
        other = copy.copy(self)
        other._use(connection)
        return other

    def _use(self, connection: Connection) -> None:
        self._connection, self.model = connection, connection.model
        self._failover = None
        self._reader = TableReader(self._connection)
        self._lookups = Lookups(self._connection, BlockingTransport())
        self._schemas: dict[str, TableSchema] = {}
        self._subscriptions: weakref.WeakSet[Subscription] = weakref.WeakSet()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Also ends this client's subscriptions. Its writers live on until they are closed."""
        for subscription in list(self._subscriptions):
            subscription.close()
        self._connection.close()
        if self._failover:
            self._failover.close()

    def models(self) -> list[ModelInfo]:
        """Every model at `address` that the token may see, by name, those that have left too."""
        return models.list_models(self._connection)

    # Tables

    @_following
    def create_table(
        self,
        name: str,
        dim: int,
        dtype: Any = "float32",
        num_rows: int | None = None,
        **options: Any,
    ) -> TableInfo:
        """Create a table unless it exists alike, or raise its `num_rows`. None allows any id.

        `options` are the other fields of `TableSchema`.
        """
        schema = wire.encode_schema(TableSchema(name, dim, dtype, num_rows, **options))
        request = rpc.CreateTableRequest(model=self.model, schema=schema)
        compare_watermarks(self._connection)  # or a shard that lost it would pass for empty
        table = wire.decode_table(*self._connection.ask_all("CreateTable", request))
        self._schemas[name] = table.schema
        return table

    @_following
    def tables(self, *, snapshot: str | None = None, label: str | None = None) -> list[TableInfo]:
        """In order of name. A table that some shard lacks counts as loading."""
        if label is not None:
            return self._at_label(label, snapshot, lambda name: self.tables(snapshot=name))
        request = rpc.ListTablesRequest(model=self.model, snapshot=snapshot)
        return decode_tables(self._connection.ask_all("ListTables", request))

    def table(
        self, name: str, *, snapshot: str | None = None, label: str | None = None
    ) -> TableInfo:
        tables = {table.name: table for table in self.tables(snapshot=snapshot, label=label)}
        return tables[names.resolve(name, tables, self.model)]

    @_following
    def drop_table(self, name: str) -> None:
        """Delete a table and its rows. A writer that holds it fails."""
        request = rpc.DropTableRequest(model=self.model, table=names.check_name(name, "table"))
        self._connection.remove_from_all("DropTable", request)
        self._schemas.pop(name, None)

    def progress(self, tables: Iterable[str] | None = None) -> Progress:
        """Of the newest run among these tables, or among all that are not leftovers."""
        found = {table.name: table for table in self.tables()}
        if tables is None:
            return Progress.of_tables(each.progress for each in found.values() if not each.leftover)
        wanted = (names.resolve(name, found, self.model) for name in tables)
        return Progress.of_tables(found[name].progress for name in wanted)

    # Reading

    @_following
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
        """Look up ids, or text `keys`. By key or `by_raw_id`, the result has the rows' own ids."""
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

    @_following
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

    def get_keys(
        self, table: str, ids: Any, *, snapshot: str | None = None, label: str | None = None
    ) -> list[str | None]:
        """The text key of each id, or None where it has none."""
        if label is not None:
            return self._at_label(
                label, snapshot, lambda at: self.get_keys(table, ids, snapshot=at)
            )
        return self._keys_at(snapshot).keys_of(table, as_ids(ids))

    @_following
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

    @_following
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
        selection = self._selection(table, columns, state, self._snapshot_name(snapshot, label))

        def batches() -> Iterator[RowBatch]:
            name = selection.snapshot
            with leased(self._connection, name) if name else nullcontext():
                scan = rpc.ScanRequest(selection=selection, first=scope.first, last=scope.last)
                for _, batch in scan_tables(self._connection, [scan]):
                    yield batch.copy()  # the caller's to change

        return batches()

    @_following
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

    def placement(self) -> Placement:
        """Its `bucket_of(ids)` and `shard_of(ids)` say where rows live."""
        return self._connection.fleet.placement

    @_following
    def stats(self) -> list[ShardStats]:
        return ask_for_stats(self._connection)

    # Writing

    def writer(
        self,
        run: str | None = None,
        *,
        rank: int = 0,
        world_size: int = 1,
        takeover: bool | None = None,
        paced: bool = False,
        memory_limit: int = 256 * limits.MIB,
        spill_limit: int = 16 * 1024 * limits.MIB,
        spill_dir: str | Path | None = None,
        dirty_limit: int = 1 << 24,
        cut_limit: int = 1024 * limits.MIB,
        max_bytes_per_second: float | None = None,
        whole_model: bool = False,
    ) -> Writer:
        """A writer for one rank of a run, or with `run=None` for a new run of its own.

        It waits for tables that another run holds, unless `takeover` or PS_TAKEOVER=1 fences that
        run. If `paced`, it sends only on `advance` and `flush`. Rows that wait take up to
        `memory_limit` bytes, and then `spill_limit` in `spill_dir`. Past `dirty_limit` marked ids,
        tables are sent whole. A cut copies `cut_limit` bytes to memory, and the rest to
        `spill_dir`. With `whole_model`, tables of the run before that this one does not claim are
        leftovers.
        """
        if min(memory_limit, spill_limit, dirty_limit, cut_limit) < 0:
            raise InvalidInputError(
                "memory_limit, spill_limit, dirty_limit and cut_limit cannot be negative"
            )
        rate = max_bytes_per_second
        if rate is not None and not (isinstance(rate, Real) and rate > 0):
            raise InvalidInputError(
                f"max_bytes_per_second is a positive number, or None for no limit, not {rate!r}"
            )
        bounds = Bounds(memory_limit, spill_limit, spill_dir, dirty_limit, cut_limit, rate)
        return Writer(
            self._connection,
            self._schema,
            run,
            rank,
            world_size,
            takeover,
            paced,
            bounds,
            whole_model,
        )

    def set_keys(
        self, table: str, ids: Any, keys: Iterable[str | None], *, replace: bool = False
    ) -> None:
        """Give each id a text key, whether or not it has a row yet. A trainer may be running.

        It raises `ConflictError`, and changes nothing, if an id has another key or a key another
        id. With `replace` the new pairs win, and None takes an id's key away.
        """
        known = {each.name: each for each in self.tables()}
        known[names.resolve(table, known, self.model, exact=True)].check_ids(ids := as_ids(ids))
        if pairs := text_keys.paired(ids, keys):
            with self.writer() as writer:
                reader = self._keys_at(None).reader(table)
                text_keys.set_keys(writer, reader, pairs, overwrite=replace)

    # Snapshots

    @_following
    def create_snapshot(self, name: str, *, timeout: float = _HOUR) -> SnapshotInfo:
        """Keep all that the servers have acknowledged. Refused while a table is loading."""
        return operations.create(self._connection, names.check_name(name, "snapshot"), timeout)

    def snapshots(self) -> list[SnapshotInfo]:
        """Oldest first, abandoned ones included."""
        return list(History.of(self._connection).snapshots.values())

    @_following
    def tag(self, snapshot: str, tags: Mapping[str, Any]) -> SnapshotInfo:
        """Add tags to a snapshot, or to that of a label. A value of None removes its tag."""
        return operations.tag(self._connection, names.check_name(snapshot, "snapshot"), tags)

    @_following
    def delete_snapshot(self, name: str) -> None:
        operations.delete(self._connection, names.check_name(name, "snapshot"))

    @_following
    def rollback(self, name: str, *, timeout: float = _HOUR) -> SnapshotInfo:
        """Replace the model with a snapshot and fence its runs. If cut short, call it again."""
        return operations.roll_back(self._connection, name, timeout)

    # Labels

    @_following
    def promote(self, snapshot: str, label: str = "production", *, message: str = "") -> LabelInfo:
        """Point a label at a snapshot, newer or older, or at that of another label."""
        return labels.promote(
            self._connection, names.check_name(snapshot, "snapshot"), label, message
        )

    def labels(self) -> dict[str, LabelInfo]:
        """By name, with "latest" if there is a snapshot that is at one step and complete."""
        return History.of(self._connection).labels

    @_following
    def remove_label(self, label: str) -> None:
        """Its followers keep the snapshot that they have, and wait for the label to come back."""
        labels.remove(self._connection, label)

    def _snapshot_name(self, snapshot: str | None, label: str | None) -> str | None:
        """The snapshot to read, if any. Resolving a label once keeps a long read to one."""
        if label is None:
            return None if snapshot is None else names.check_name(snapshot, "snapshot")
        if snapshot is not None:
            raise InvalidInputError("give a snapshot or a label, not both")
        return labels.resolve(self._connection, label).name

    def _at_label(
        self, label: str, snapshot: str | None, read: Callable[[str | None], _Result]
    ) -> _Result:
        if snapshot is not None:
            raise InvalidInputError("give a snapshot or a label, not both")
        return labels.read_at(self._connection, label, read)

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

    def _schema(self, name: str) -> TableSchema:
        """For a writer: the server's schema or, while it is away, the last that we saw."""
        known = self._schemas.get(names.check_name(name, "table"))
        request = rpc.GetEmbeddingsRequest(selection=self._selection(name, None, False, None))
        try:
            timeout = 0 if known else self._connection.timeout  # 0 is one short attempt
            answer = self._connection.ask_any("GetEmbeddings", request, timeout)
        except UnavailableError:
            if known is None:
                raise
            return known
        schema = wire.decode_schema(answer.table.schema)
        self._schemas[names.resolve(name, [schema.name], self.model, exact=True)] = schema
        return schema


def _table_names(tables: Iterable[str]) -> list[str]:
    return [names.check_name(n, "table") for n in ([tables] if isinstance(tables, str) else tables)]
