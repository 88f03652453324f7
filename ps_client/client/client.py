"""`Client`: its connections, and its methods that change tables, snapshots and labels."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from numbers import Real
from pathlib import Path
from typing import Any, Self, TypeVar, cast

from ps_client import text_keys
from ps_client.client.reads import Reads
from ps_client.connection import LONG_CALL_SECONDS, Connection, resolve_address
from ps_client.connection.endpoint import configured_address
from ps_client.credentials import Credentials, channel_credentials
from ps_client.snapshots import labels, models, operations
from ps_client.snapshots.failover import PATIENCE_SECONDS, Failover
from ps_client.snapshots.history import LabelInfo, SnapshotInfo, history_of
from ps_client.snapshots.models import ModelInfo
from ps_client.snapshots.watermarks import compare_watermarks
from ps_client.stats import ShardStats, ask_for_stats
from ps_client.writer.state import Bounds
from ps_client.writer.writer import Writer
from ps_core import limits, names, wire
from ps_core.arrays import as_ids, reuse_large_blocks
from ps_core.errors import InvalidInputError, UnavailableError
from ps_core.placement import Placement
from ps_core.schema import TableInfo, TableSchema
from ps_core.v1 import service_pb2 as rpc

_FALLBACK_SECONDS = 5.0

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _following(method: _Method) -> _Method:
    """Repeat the call on the new fleet if the model moves."""

    @wraps(method)
    def call(self: Reads, *arguments: Any, **options: Any) -> Any:
        return self._connection.following(lambda: method(self, *arguments, **options))

    return cast(_Method, call)


class Client(Reads):
    """One model on a ps-server, or on a fleet of them. Any number of threads may share a client.

    It connects at its first call, and retries for `timeout` while a shard is away. A shard that
    hangs delays only the calls that need it.

    Reads take any unique dotted suffix of a table's name. With `snapshot` they read that snapshot,
    and with `label` the one that it points at. Writes and destructive calls take the exact name.
    """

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
        self._has_default_address = configured_address(address) is None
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
            hasty = connection.clone(min(timeout, PATIENCE_SECONDS))
            other = connection.at_address(fallback, min(timeout, _FALLBACK_SECONDS))
            self._failover = Failover(*map(self._through, (connection, hasty, other)))

    def _through(self, connection: Connection) -> Self:
        """A client like this one that makes its calls through that connection."""
        other = copy.copy(self)
        other._use(connection)
        return other

    def _use(self, connection: Connection) -> None:
        super()._use(connection)
        self._schemas: dict[str, TableSchema] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the client's connections and subscriptions. Its writers live on until closed."""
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
    def drop_table(self, name: str) -> None:
        """Delete a table and its rows. A writer that holds it fails."""
        request = rpc.DropTableRequest(model=self.model, table=names.check_name(name, "table"))
        self._connection.remove_from_all("DropTable", request)
        self._schemas.pop(name, None)

    def placement(self) -> Placement:
        """How the fleet divides the ids, with `bucket_of(ids)` and `shard_of(ids)`."""
        return self._connection.fleet.placement

    @_following
    def stats(self) -> list[ShardStats]:
        """Each shard's counters, gauges, tables, writers and followers, as plain data."""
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
            self.get_keys(table, ids[:1])  # raises if the keys are lost, before any table is made
            with self.writer() as writer:
                reader = self._keys_at(None).reader(table)
                text_keys.set_keys(writer, reader, pairs, overwrite=replace)

    # Snapshots

    @_following
    def create_snapshot(self, name: str, *, timeout: float = LONG_CALL_SECONDS) -> SnapshotInfo:
        """Keep all that the servers have acknowledged. Refused while a table is loading."""
        return operations.create(self._connection, names.check_name(name, "snapshot"), timeout)

    def snapshots(self) -> list[SnapshotInfo]:
        """The model's snapshots, oldest first, abandoned ones included."""
        return list(history_of(self).snapshots.values())

    @_following
    def tag(self, snapshot: str, tags: Mapping[str, Any]) -> SnapshotInfo:
        """Add tags to a snapshot, or to that of a label. A value of None removes its tag."""
        return operations.tag(self._connection, names.check_name(snapshot, "snapshot"), tags)

    @_following
    def delete_snapshot(self, name: str) -> None:
        """Delete a snapshot from every shard. Raises `ConflictError` if a label points at it."""
        operations.delete(self._connection, names.check_name(name, "snapshot"))

    @_following
    def rollback(self, name: str, *, timeout: float = LONG_CALL_SECONDS) -> SnapshotInfo:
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
        """The labels by name, with "latest" if some snapshot is at one step and complete."""
        return history_of(self).labels

    @_following
    def remove_label(self, label: str) -> None:
        """Remove a label. Its followers keep their snapshot, and wait for the label to return."""
        labels.remove(self._connection, label)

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
