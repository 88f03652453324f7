"""`CachedTable`: keeps a `LookupCache` fresh from a subscription, and fetches its misses."""

import logging
import threading
from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from ps_core.arrays import EMBEDDING_DTYPES, Array, Ids
from ps_core.batch import RowBatch
from ps_core.errors import ConflictError, NotReadyError, PSError, UnavailableError
from ps_core.placement import Placement
from ps_core.quantize import Encoding, encode_rows, fused_width
from ps_core.schema import TableSchema
from serving_hooks.cache.fetcher import Fetcher
from serving_hooks.cache.rows import LookupCache
from serving_hooks.replica.tensors import Destination, Write

_log = logging.getLogger(__name__)


class CachedTable(Destination):
    """Any thread calls `lookup`. The cache has its own lock, so updates here need no gate."""

    encoding: Encoding = "int8"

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
        self._num_rows: int | None = None
        """No id from here on has a row. No event says that a table has grown, but its rows do."""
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

    def difference(self, schema: TableSchema) -> str | None:
        if schema.dim != self._dim:
            return f"its rows are {self._dim} wide in the model and {schema.dim} on the server"
        if schema.dtype not in EMBEDDING_DTYPES:
            return f"its rows are {schema.dtype}, which cannot be quantized"
        return None

    def start_copy(self, schema: TableSchema, shard: int, placement: Placement) -> None:
        if self._table and self._table[0].raw_ids != schema.raw_ids:
            raise ConflictError(
                f"table {schema.name!r} has changed whether it has raw ids; build the model again"
            )
        _compile_loops()
        self._cache.start_copy(shard)
        self._num_rows = None if schema.raw_ids else schema.num_rows
        self._table = schema, placement

    def prepare(self, batch: RowBatch, encoding: Encoding, shard: int) -> list[Write]:
        rows = encode_rows(batch.rows, "int8") if encoding == "exact" else batch.rows
        if self._num_rows is not None and len(batch):
            self._num_rows = max(self._num_rows, int(batch.ids.max()) + 1)
        self._cache.apply(batch, rows)
        return []

    def finish_copy(self, shard: int, complete: bool) -> Iterator[list[Write]]:
        if complete:
            self._cache.finish_copy(shard)
        return iter(())

    def lookup(self, keys: Ids) -> Array:
        """The int8 rows of distinct keys."""
        rows, lacking = self._cache.read(keys)
        misses = np.flatnonzero(lacking)
        answered = 0
        try:
            if len(misses):
                answered = self._fetch(keys, misses, rows)
        except PSError as error:
            if self._strict:
                raise
            if self.fetcher is None and not self._warned:  # or else a replica reports for it
                self._warned = True
                _log.warning("%s; until then, ids that it lacks give zeros", error)
        finally:
            with self._lock:
                self._counts["cache_hits"] += len(keys) - len(misses)
                self._counts["cache_misses"] += len(misses)
                self._counts["cache_unanswered"] += len(misses) - answered
        return rows

    def _fetch(self, keys: Ids, misses: Ids, rows: Array) -> int:
        """Fill in the rows at positions `misses`, and return how many of them are now known."""
        fetcher, table = self.fetcher, self._table
        if fetcher is None or table is None:
            raise NotReadyError(
                f"the cache of {self.name!r} has no server to ask; call serving_hooks.follow on "
                "its model, then wait_until_ready"
            )
        schema, placement = table
        asked = misses
        if (num_rows := self._num_rows) is not None:
            # An id outside the table has no row, and the server would refuse the whole call.
            asked = misses[(keys[misses] >= 0) & (keys[misses] < num_rows)]
        reachable = fetcher.reachable(schema, placement, keys[asked])
        if self._strict and not reachable.all():
            raise UnavailableError(f"a shard of table {schema.name!r} is not answering; check it")
        if len(asked := asked[reachable]):
            with self._cache.fetching() as fetch:
                got = fetcher.get(schema, placement, keys[asked], self.timeout)
                if problem := self.difference(got.table):
                    raise ConflictError(f"table {schema.name!r} has changed, and now {problem}")
                fused, row_ids = encode_rows(got.rows, "int8"), got.ids if schema.raw_ids else None
                rows[asked] = self._cache.fill(fetch, keys[asked], fused, got.found, row_ids)
        return len(misses) - int((~reachable).sum())


@cache
def _compile_loops() -> None:
    """Numba compiles at the first call, which would otherwise be a prediction's."""
    rows = encode_rows(np.zeros((1, 1), np.float32), "int8")
    scratch, keys = LookupCache(1, rows.shape[1]), np.zeros(1, np.int64)
    with scratch.fetching() as fetch:
        scratch.fill(fetch, keys, rows, np.ones(1, bool), row_ids=keys)
