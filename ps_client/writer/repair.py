"""`Repair`: finds the rows in which one shard differs from a source, so that only those are sent.

It belongs to the shard's link thread. Training may go on meanwhile, since a row that changes after
it was compared is dirty.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from ps_client.connection import Endpoint
from ps_client.digests import Digests
from ps_client.row_source import RowSource
from ps_core.arrays import MAX_ID, MIN_ID, NO_IDS, Ids, distinct
from ps_core.errors import NotFoundError
from ps_core.v1 import data_pb2
from ps_core.v1 import service_pb2 as rpc

logger = logging.getLogger(__package__)

_CALL_SECONDS = 30.0


class Repair:
    def __init__(
        self, source: RowSource, since: str | None, own: Callable[[Ids], Ids | slice]
    ) -> None:
        """`since` is a snapshot that the source equals, but for its dirty rows."""
        self._source = source
        self.since = since
        self._own = own
        self._first = max(source.id_range.first, MIN_ID)
        """The ids below this have been searched."""
        self._search: Iterator[Ids] | None = None
        self._shard: Endpoint | None = None
        self.found: Ids = NO_IDS
        """Ascending ids that differ, from the last `search`."""
        self.ended = False

    def search(self, shard: Endpoint, model: str) -> None:
        """Do a bounded piece of the work. After a failure, call it on a new connection."""
        if self._search is None or shard is not self._shard:
            self._search, self._shard = self._differing(shard, model), shard
        ids = next(self._search, None)
        self.found, self.ended = NO_IDS if ids is None else distinct(ids), ids is None

    def _differing(self, shard: Endpoint, model: str) -> Iterator[Ids]:
        if self.since is not None:
            try:
                yield from self._changed(shard, model)
                return
            except NotFoundError as error:
                logger.warning("%s; comparing digests instead", error)
                self.since = None
        source = self._source
        selection = rpc.Selection(
            model=model,
            table=source.schema.name,
            columns=data_pb2.Columns(start=source.columns[0], stop=source.columns[1]),
            with_state=bool(source.schema.state),
        )
        digests, scope = (
            Digests([shard], _CALL_SECONDS),
            replace(source.id_range, first=self._first),
        )
        for stretch, differing in digests.compare(selection, source, scope, self._own):
            self._first = stretch.first
            yield NO_IDS  # so that the link gets its turn while nothing differs
            yield from differing

    def _changed(self, shard: Endpoint, model: str) -> Iterator[Ids]:
        scope = self._source.id_range
        while self._first <= scope.last:
            request = rpc.ListChangesRequest(
                model=model,
                table=self._source.schema.name,
                snapshot=self.since,
                first=self._first,
                last=min(scope.last, MAX_ID),
                modulus=scope.modulus,
                remainder=scope.remainder,
            )
            answer = shard.attempt("ListChanges", request, _CALL_SECONDS)
            yield np.frombuffer(answer.ids, np.int64)
            if not answer.HasField("next"):
                return
            self._first = answer.next
