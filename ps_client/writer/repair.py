"""`Repair`: finds the rows in which one shard differs from a source, so that only those are sent.

It belongs to the shard's link thread. That thread has many repairs search at once, and waits for
them all, so that small tables do not cost a round trip each.
Training may go on meanwhile, since a row that changes after it was compared is dirty.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ps_client.connection import Endpoint
from ps_client.digests import Digests
from ps_client.row_source import RowSource
from ps_core import limits
from ps_core.arrays import MAX_ID, MIN_ID, NO_IDS, Ids, distinct
from ps_core.errors import ConflictError, NotFoundError
from ps_core.v1 import data_pb2
from ps_core.v1 import service_pb2 as rpc

logger = logging.getLogger(__package__)

Baseline = str | Sequence[bytes]
"""What a source equals, but for its dirty rows: a snapshot, or the live model at a cursor of each
shard."""

_CALL_SECONDS = 30.0
_IDS_PER_SEARCH = 1 << 16
_THREADS = 64
_SEARCHES_PER_TURN = 1024
_COMPARED_BYTES_PER_TURN = 32 * limits.MIB
_MAX_FOUND_IDS = 1 << 20

_Finding = tuple[Ids, int | None]
"""Ids that differ, and the id from which a new connection must search, or None at the end."""


class Repair:
    def __init__(
        self,
        source: RowSource,
        since: Baseline | None,
        own: Callable[[Ids], Ids | slice],
        shard: int,
    ) -> None:
        self._source = source
        self.since = since
        self._own = own
        self._index = shard
        self._first = max(source.id_range.first, MIN_ID)
        """The ids below this have been searched."""
        self._search: Iterator[_Finding] | None = None
        self._shard: Endpoint | None = None
        self.found: Ids = NO_IDS
        """Ascending ids that differ, from the last `search`."""
        self.ended = False
        """No ids follow those in `found`."""

    def bytes_to_compare(self) -> int:
        """Roughly how much of the source the next `search` reads."""
        if self.since is not None:
            return 0
        ids = self._source.ids_from(self._first, _IDS_PER_SEARCH)
        return len(ids) * self._source.schema.row_bytes

    def search(self, shard: Endpoint, model: str) -> None:
        """Do a bounded piece of the work. After a failure, call it on a new connection."""
        if self._search is None or shard is not self._shard:
            self._search, self._shard = self._differing(shard, model), shard
        ids, following = next(self._search, (NO_IDS, None))
        self.found, self.ended = distinct(ids), following is None
        if following is not None:
            self._first = following

    def _differing(self, shard: Endpoint, model: str) -> Iterator[_Finding]:
        if self.since is not None:
            try:
                yield from self._changed(shard, model, self.since)
                return
            except (NotFoundError, ConflictError) as error:
                logger.warning("%s; comparing digests instead", error)
                self.since = None
            yield NO_IDS, self._first  # since the caller did not reckon with reading rows
        yield from self._compared(shard, model)

    def _compared(self, shard: Endpoint, model: str) -> Iterator[_Finding]:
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
            found = NO_IDS
            for ids in differing:
                if len(found := np.concatenate((found, ids))) >= _IDS_PER_SEARCH:
                    yield found, stretch.first
                    found = NO_IDS
            yield found, stretch.last + 1 if stretch.last < min(scope.last, MAX_ID) else None

    def _changed(self, shard: Endpoint, model: str, since: Baseline) -> Iterator[_Finding]:
        scope = self._source.id_range
        request = rpc.ListChangesRequest(
            model=model,
            table=self._source.schema.name,
            last=min(scope.last, MAX_ID),
            modulus=scope.modulus,
            remainder=scope.remainder,
        )
        if isinstance(since, str):
            request.snapshot = since
        elif self._index < len(since) and since[self._index]:
            request.cursor = since[self._index]
        else:
            raise NotFoundError(f"the model was not read from {shard.name}")
        while self._first <= scope.last:
            request.first = self._first
            answer = shard.attempt("ListChanges", request, _CALL_SECONDS)
            following = answer.next if answer.HasField("next") else None
            yield np.frombuffer(answer.ids, np.int64), following


def search_together(repairs: Sequence[Repair], search: Callable[[Repair], None], held: int) -> None:
    """Search for the first repair, and beside it for as many of the next as are little work.

    `held` counts the ids that repairs have found earlier, and that still take memory. This returns,
    or raises the first failure, only when no search is running any more.
    """
    first, *rest = _one_turn(repairs)
    waiting, found, failures = deque(rest), [held], list[Exception]()

    def run(repair: Repair) -> None:
        try:
            search(repair)
            found.append(len(repair.found))
        except Exception as error:
            failures.append(error)

    def take_turns() -> None:
        while not failures and sum(found) < _MAX_FOUND_IDS:
            try:
                repair = waiting.popleft()
            except IndexError:
                return
            run(repair)

    # Daemons, unlike a pool's threads: a source may keep one waiting while the program exits.
    helpers = []
    try:
        for _ in rest[:_THREADS]:
            helper = threading.Thread(target=take_turns, name="ps-search", daemon=True)
            helper.start()
            helpers.append(helper)
    except RuntimeError:  # Python is exiting, or may start no more threads
        pass
    run(first)
    take_turns()
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[0]


def _one_turn(repairs: Sequence[Repair]) -> Sequence[Repair]:
    """Fresh rows wait for the end of a turn, and its reads compete with training."""
    size, repairs = 0, repairs[:_SEARCHES_PER_TURN]
    for count, repair in enumerate(repairs if len(repairs) > 1 else ()):
        if (size := size + repair.bytes_to_compare()) > _COMPARED_BYTES_PER_TURN:
            return repairs[: max(count, 1)]
    return repairs
