"""`CachedTable`: keeps a `LookupCache` fresh from a subscription, and fetches its misses."""

import logging
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from ps_client import Lookup
from ps_core.arrays import EMBEDDING_DTYPES, NO_IDS, Array, Ids, Mask
from ps_core.batch import RowBatch
from ps_core.errors import ConflictError, NotReadyError, PSError, UnavailableError
from ps_core.placement import Placement
from ps_core.quantize import Encoding, encode_rows, fused_width
from ps_core.schema import TableSchema
from serving_hooks.cache.fetcher import Fetcher
from serving_hooks.cache.rows import Fetch, LookupCache
from serving_hooks.follower.destination import Destination, Write

_log = logging.getLogger(__name__)

_COLLISIONS = "_embedding_module."
"""This is part of the name of each table of TorchRec's managed-collision collections."""


class CachedTable(Destination):
    """Any thread may `look_up`. The cache has its own lock, so live updates need no gate."""

    encoding: Encoding = "int8"
    holds_all = False

    def __init__(
        self, table: str | None, dim: int, capacity: int, timeout: float, strict: bool
    ) -> None:
        self.name, self.named = table or "", table is not None
        self.timeout = timeout
        self.fetcher: Fetcher | None = None
        """Set while a replica follows."""
        self._dim, self._capacity, self._strict = dim, capacity, strict
        self._cache = LookupCache(capacity, fused_width(dim, "int8"))
        self._table: tuple[TableSchema, Placement] | None = None
        self._raw_ids: bool | None = None
        self._shared: CachedTable | None = None
        """Of a managed-collision table: the rows that unmapped ids share, cached by their slots."""
        self._warned = False
        self._lock = threading.Lock()  # for the counts
        self._counts: Counter[str] = Counter()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a model starts with an empty cache, and follows nothing."""
        table = self.name if self.named else None
        return CachedTable, (table, self._dim, self._capacity, self.timeout, self._strict)

    def counts(self) -> Counter[str]:
        with self._lock:
            return self._counts + Counter(cache_rows=len(self._cache))

    def attach(self, fetcher: Fetcher) -> Callable[[], None]:
        """Fetch misses through it, until the returned function is called."""
        _compile_loops()
        self.fetcher, self._table, self._shared = fetcher, None, None
        return partial(setattr, self, "fetcher", None)

    @contextmanager
    def at_rest(self) -> Iterator[None]:
        with self._lock, self._cache.lock, self._shared.at_rest() if self._shared else ExitStack():
            yield

    def difference(self, schema: TableSchema, *, resized: bool = False) -> str | None:
        if schema.dim != self._dim:
            return f"its rows are {self._dim} wide in the model and {schema.dim} on the server"
        if schema.dtype not in EMBEDDING_DTYPES:
            return f"its rows are {schema.dtype}, which cannot be quantized"
        if self._raw_ids not in (None, schema.raw_ids):
            return "it has raw ids only in the model or only on the server"
        if (
            self._strict
            and schema.raw_ids
            and _COLLISIONS in schema.name
            and not schema.shared_rows
        ):
            return (
                "it does not say which rows its unmapped ids share; let a trainer of this release "
                "write it, or pass strict=False to serve zeros for those ids"
            )
        return None

    def describe(self, schema: TableSchema, placement: Placement) -> list[Write]:
        def take_schema() -> None:
            self._raw_ids = schema.raw_ids
            self._shared = self._cache_of_shared_rows(schema, placement)
            self._table = schema, placement

        self._server_name = schema.name
        return [Write(take_schema)]

    def _cache_of_shared_rows(
        self, schema: TableSchema, placement: Placement
    ) -> "CachedTable | None":
        if not (schema.raw_ids and schema.shared_rows):
            return None
        shared = self._shared
        if shared is None or shared._capacity != len(schema.shared_rows):
            capacity = len(schema.shared_rows)
            shared = CachedTable(schema.name, self._dim, capacity, self.timeout, self._strict)
        shared.status, shared._table = self.status, (replace(schema, raw_ids=False), placement)
        return shared

    def _caches(self) -> list[LookupCache]:
        return [self._cache, self._shared._cache] if self._shared else [self._cache]

    def start_copy(self, shard: int) -> list[Write]:
        def distrust_rows() -> None:
            # If its fetch fails, an old row is better than none, but not in another snapshot.
            live = self.fetcher is None or self.fetcher.snapshot is None
            for rows in self._caches():
                rows.start_copy(shard, keep_values=live)

        return [Write(distrust_rows)]

    def prepare(self, batch: RowBatch, encoding: Encoding, shard: int) -> list[Write]:
        exact = encoding == "exact"
        rows = self._encode(self._server_name, batch.rows, "int8") if exact else batch.rows
        raw_ids = () if batch.raw_ids is None else (batch.raw_ids,)
        return [Write(self._apply, (batch.ids, rows, batch.deleted, *raw_ids))]

    def _apply(self, ids: Ids, rows: Array, deleted: Ids, raw_ids: Ids | None = None) -> None:
        self._cache.apply(RowBatch(ids, rows, NO_IDS, raw_ids=raw_ids, deleted=deleted))
        if self._shared:
            self._shared._apply(ids, rows, deleted)

    def finish_copy(self, shard: int, complete: bool) -> Iterator[tuple[list[Write], Ids]]:
        def trust_absences() -> None:
            for rows in self._caches():
                rows.finish_copy(shard)

        if complete:
            yield [Write(trust_absences)], NO_IDS

    def abandon_copies(self) -> None:
        """It knows of a copy only by its writes."""

    def has_room_for(self, ids: Ids) -> Mask:
        return np.ones(len(ids), bool)


def look_up(wanted: Mapping[CachedTable, Ids]) -> list[Array]:
    """The int8 rows of each table's distinct keys. What several lack is fetched in one call."""
    reads = [_Read(table, keys, table.fetcher) for table, keys in wanted.items()]
    _complete(reads)
    sharing = {read: found for read in reads if (found := read.shared_rows())}
    _complete([shared for shared, _, _ in sharing.values()])
    for read, (shared, positions, places) in sharing.items():
        read.rows[positions] = shared.rows[places]
        read.count_unanswered(shared.unanswered)
    return [read.rows for read in reads]


def _complete(reads: list["_Read"]) -> None:
    calls: defaultdict[object, list[_Read]] = defaultdict(list)
    for read in reads:
        if len(read.misses):
            calls[read.call].append(read)
    try:
        for together in calls.values():
            _fetch(together)
    finally:
        for read in reads:
            read.count()


class _Read:
    """One table's part in a lookup."""

    def __init__(self, table: CachedTable, keys: Ids, fetcher: Fetcher | None) -> None:
        self.table, self._keys = table, keys
        self.rows, lacking, mapped = table._cache.read(keys)
        self._unmapped = ~lacking & ~mapped
        self.misses = np.flatnonzero(lacking)
        self.unanswered = len(self.misses)
        self._fetcher, self._source = fetcher, table._table
        can_share = self._fetcher and self._source and not self._source[0].raw_ids
        self.call: object = (self._fetcher, table.timeout, table._strict) if can_share else self
        """Reads that have the same value here are fetched in one call."""

    def source(self) -> tuple[Fetcher, TableSchema, Placement]:
        if self._fetcher is None or self._source is None:
            raise NotReadyError(
                f"the cache of {self.table.name!r} has no server to ask; call "
                "serving_hooks.follow on its model, then wait_until_ready"
            )
        return self._fetcher, *self._source

    def choose(self) -> Ids:
        """The keys to ask for now."""
        (fetcher, schema, placement), asked = self.source(), self.misses
        if (num_rows := schema.num_rows) is not None and not schema.raw_ids:
            # An id outside the table has no row, and the server would refuse the whole call.
            asked = asked[(self._keys[asked] >= 0) & (self._keys[asked] < num_rows)]
        reachable = fetcher.reachable(schema, placement, self._keys[asked])
        if self.table._strict and not reachable.all():
            raise UnavailableError(
                f"a shard of table {schema.name!r} is not answering ({fetcher.last_failure}); pass "
                "strict=False to serve zeros meanwhile"
            )
        self._asked, self.unanswered = asked[reachable], len(asked)
        return self._keys[self._asked]

    def fill(self, fetch: Fetch, got: Lookup) -> None:
        table, name = self.table, got.table.name
        if problem := table.difference(got.table):
            raise ConflictError(f"table {name!r} has changed, and now {problem}")
        table.status.count_overflow(name, "int8", len(got.overflowed))
        fused = got.rows if got.encoding == "int8" else table._encode(name, got.rows, "int8")
        keys, row_ids = self._keys[self._asked], got.ids if self.source()[1].raw_ids else None
        self._unmapped[self._asked] = ~got.found
        self.rows[self._asked] = table._cache.fill(fetch, keys, fused, got.found, row_ids)
        self.unanswered -= len(keys)

    def shared_rows(self) -> "tuple[_Read, Ids, Ids] | None":
        """A read of the rows that unmapped ids share, with each id's position in both reads."""
        shared = self.table._shared
        if shared is None or shared._table is None:
            return None
        # A row that is kept while the server is being loaded is not all zeros, and stays.
        positions = np.flatnonzero(self._unmapped & ~self.rows.any(axis=1))
        slots = shared._table[0].shared_row_of(self._keys[positions])
        slots, places = np.unique(slots, return_inverse=True)
        return _Read(shared, slots, self._fetcher), positions, places

    def count(self) -> None:
        with self.table._lock:
            self.table._counts["cache_hits"] += len(self._keys) - len(self.misses)
            self.table._counts["cache_misses"] += len(self.misses)
        self.count_unanswered(self.unanswered)

    def count_unanswered(self, ids: int) -> None:
        with self.table._lock:
            self.table._counts["cache_unanswered"] += ids


def _fetch(reads: list[_Read]) -> None:
    table = reads[0].table
    try:
        fetcher, _, placement = reads[0].source()
        if asking := {read: keys for read in reads if len(keys := read.choose())}:
            with ExitStack() as stack:
                fetches = [stack.enter_context(read.table._cache.fetching()) for read in asking]
                wanted = [(read.source()[1], keys) for read, keys in asking.items()]
                answers = fetcher.get(wanted, placement, table.timeout)
                for read, fetch, got in zip(asking, fetches, answers, strict=True):
                    read.fill(fetch, got)
    except PSError as error:
        if table._strict:
            raise
        if len(reads) > 1:  # one table's trouble must not cost the others their rows
            for read in reads:
                _fetch([read])
        elif reads[0]._fetcher is None and not table._warned:  # or else a replica reports for it
            table._warned = True
            _log.warning("%s; until then, ids that it lacks give zeros", error)


@cache
def _compile_loops() -> None:
    """Numba compiles at the first call, which would otherwise be a prediction's."""
    rows = encode_rows(np.zeros((1, 1), np.float32), "int8")
    scratch, keys = LookupCache(1, rows.shape[1]), np.zeros(1, np.int64)
    with scratch.fetching() as fetch:
        scratch.fill(fetch, keys, rows, np.ones(1, bool), row_ids=keys)
