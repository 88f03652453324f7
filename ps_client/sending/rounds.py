"""Turning a shard's queue into batches, on that shard's link thread.

A round sends all that waited when it began, so its last batch can say which step is delivered. Full
sends are spread over many rounds, and no step is delivered until they end.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ps_client.sending.backlog import Backlog
from ps_client.sending.state import WriterState
from ps_client.sending.tables import PIECE_BYTES, HeldTable, TablePart, screen
from ps_core import framing, limits
from ps_core.arrays import MAX_ID, MIN_ID, NO_IDS, Ids, is_among
from ps_core.batch import RowBatch
from ps_core.errors import PSError
from ps_core.placement import BUCKETS
from ps_core.v1 import service_pb2 as rpc

_PIECES_PER_BATCH = 256
_LOAD_PIECES_PER_ROUND = 32


@dataclass
class Outgoing:
    """A batch, and what its acknowledgement will mean."""

    head: rpc.Batch
    since: float
    changes: framing.Parts = field(default_factory=list)
    nbytes: int = 0
    rows: int = 0
    deleted: int = 0
    flush_number: int = 0
    """The flush that it completes."""

    def request(self) -> bytes:
        batch = [self.head.SerializeToString(), *self.changes]
        return b"".join(framing.field(rpc.WriteRequest.BATCH_FIELD_NUMBER, batch))


@dataclass(frozen=True)
class _Piece:
    table: HeldTable
    batch: RowBatch | None = None
    withheld: Ids = field(default_factory=lambda: NO_IDS)
    ends_load: bool = False

    @property
    def count(self) -> int:
        changed = 0 if self.batch is None else len(self.batch) + len(self.batch.deleted)
        return changed + len(self.withheld)


@dataclass
class _Round:
    pieces: Iterator[_Piece]
    since: float
    step: int | None
    flush_number: int
    settled: bool
    left: int
    """Roughly how many rows it has yet to send."""


class Rounds:
    """Only the link's thread calls the methods. Others may read the properties."""

    def __init__(self, state: WriterState, shard: int, early: Backlog | None) -> None:
        self._state = state
        self._shard = shard
        self._queue = state.queues[shard]
        self._early = early
        self._sends_begun = -1
        self._round: _Round | None = None
        self._concluded: tuple[int | None, int] | None = None
        self.loads: dict[HeldTable, int] = {}
        """For each table claimed on this shard, the number of its last load."""
        self._cursors: dict[TablePart, int] = {}
        """For each source that is being sent in full, the first id yet to go."""
        self._load_since: float | None = None
        self.handed_over: set[str] = set()
        """Tables of which the shard has rows that cannot be read again."""

    @property
    def since(self) -> float | None:
        current = self._round
        return self._load_since or (current.since if current else None)

    @property
    def backlog(self) -> int:
        current = self._round
        return max(current.left, 0) if current else 0

    @property
    def loading(self) -> set[HeldTable]:
        return {part.table for part in list(self._cursors)}

    def is_due(self) -> bool:
        return bool(
            self._round or self._cursors or self._sends_begun != self._state.sends_requested
        )

    def is_worth_waiting(self) -> bool:
        """Whether the next round would be one small batch, which more calls may yet fill."""
        small = self._queue.backlog.memory < PIECE_BYTES and not self._queue.backlog.dirty_count
        return small and not self._round and not self._cursors

    def take_claims(self) -> list[HeldTable]:
        """Begin the loads that were asked for, and return the tables that need a Hello."""
        with self._state.lock:
            tables = list({**self._queue.to_claim, **self._queue.to_load})
            for table in tables:
                self.loads[table] = self.loads.get(table, 0) + (table in self._queue.to_load)
            for table in self._queue.to_load:
                self._state.full_sends += 1
                for part in table.sources:
                    self._cursors[part] = MIN_ID
                    # The full send will find again whichever rows are still not finite.
                    part.refused = np.delete(part.refused, self._own(part.refused))
            self._queue.to_claim.clear()
            self._queue.to_load.clear()
        if self._cursors:
            self._load_since = self._load_since or time.monotonic()
        return tables

    def start_over(self) -> None:
        """The shard has lost data, so send again all that can be read again."""
        with self._state.lock:
            for table in self.loads:
                if table.sources:
                    self._state.load(table, [self._queue])
        self._concluded, self._sends_begun = None, -1

    def begin(self) -> list[HeldTable]:
        """Begin a round unless one is under way. The tables returned must be claimed first."""
        if self._round:
            return []
        state, queue = self._state, self._queue
        with state.lock:
            tables = self.take_claims()
            backlog, queue.backlog = queue.backlog, Backlog()
            ending, queue.to_end = list(queue.to_end), {}
            self._sends_begun = state.sends_requested
            early, self._early = self._early, None
            since = (early and early.since) or backlog.since or time.monotonic()
            left = backlog.count + (early.count // len(state.queues) if early else 0)
            pieces = self._pieces(early, backlog, ending)
            self._round = _Round(pieces, since, state.step, state.flush_number, state.settled, left)
            state.lock.notify_all()  # there is room again
        return tables

    def abandon(self) -> None:
        """Let go of all rows, and so of the files that they have spilled to."""
        self._early, self._queue.backlog.spill = None, None
        if self._round:
            self._round.pieces = iter(())

    def next_batch(self) -> Outgoing | None:
        """The round's next batch, without its sequence number, or None if it has nothing to say."""
        current = self._round
        assert current
        outgoing, size = Outgoing(rpc.Batch(), current.since), 0
        for count, piece in enumerate(current.pieces, 1):
            change = rpc.Change(
                table=piece.table.schema.name,
                load=self.loads[piece.table],
                ends_load=piece.ends_load,
                withheld=piece.withheld.tobytes(),
            )
            if piece.batch is None:
                parts: framing.Parts = [change.SerializeToString()]
            else:
                parts = framing.with_rows(change, piece.batch)
                outgoing.nbytes += piece.batch.nbytes
                outgoing.rows += len(piece.batch)
                outgoing.deleted += len(piece.batch.deleted)
            outgoing.changes += framing.field(rpc.Batch.CHANGES_FIELD_NUMBER, parts)
            self._concluded = None
            size += piece.count * piece.table.schema.row_bytes
            if size >= PIECE_BYTES or count == _PIECES_PER_BATCH:
                current.left -= outgoing.rows + outgoing.deleted
                return outgoing
        self._round = None
        if not self._cursors:
            self._load_since = None
            if self._concluded != (current.step, current.flush_number):
                return self._conclude(current, outgoing)
        return outgoing if outgoing.changes else None

    def _conclude(self, current: _Round, outgoing: Outgoing) -> Outgoing:
        self._concluded = (current.step, current.flush_number)
        with self._state.lock:
            refused = any(len(part.refused) for table in self.loads for part in table.parts)
        outgoing.flush_number = current.flush_number
        outgoing.head.flushed = current.settled and not refused
        if current.step is not None:
            outgoing.head.step = current.step
        return outgoing

    def _pieces(
        self, early: Backlog | None, backlog: Backlog, ending: list[HeldTable]
    ) -> Iterator[_Piece]:
        try:
            if early:
                yield from self._drain(early, shared=True)
            yield from self._drain(backlog, shared=False)
            for table in ending:
                yield _Piece(table, ends_load=True)
            for _ in range(_LOAD_PIECES_PER_ROUND):
                if not self._cursors:
                    break
                yield self._load_piece(next(iter(self._cursors)))
        except PSError as error:
            if error.transient:  # but the rest of the round is lost with this generator
                raise PSError(f"rows could not be read for sending: {error}") from error
            raise

    def _drain(self, backlog: Backlog, *, shared: bool) -> Iterator[_Piece]:
        for part, ids in backlog.withheld.items():
            ids, step = ids[self._own(ids)], part.rows_per_piece
            for start in range(0, len(ids), step):
                yield _Piece(part.table, withheld=ids[start : start + step])
        for part in dict.fromkeys([*(backlog.spill.parts if backlog.spill else ()), *backlog.rows]):
            self.handed_over.add(part.table.schema.name)
            for batch in self._handed_rows(backlog, part):
                if shared:
                    batch = batch.take(
                        self._own(batch.ids), batch.deleted[self._own(batch.deleted)]
                    )
                yield _Piece(part.table, batch)
        for part, dirty in backlog.dirty.items():
            ids = dirty.ids()
            if part in self._cursors:
                ids = ids[ids < self._cursors[part]]  # the full send will come to the others
            ids, step = ids[self._own(ids)] if shared else ids, part.rows_per_piece
            for start in range(0, len(ids), step):
                yield self._read(part, ids[start : start + step])

    def _handed_rows(self, backlog: Backlog, part: TablePart) -> Iterator[RowBatch]:
        chunks = backlog.rows[part].chunks if part in backlog.rows else ()
        newer = RowBatch.coalesce(chunks) if len(chunks) > 1 else next(iter(chunks), None)
        if backlog.spill:
            outdated = NO_IDS if newer is None else np.sort(np.append(newer.ids, newer.deleted))
            for batch in backlog.spill.read(part, part.rows_per_piece):
                yield batch.take(~is_among(batch.ids, outdated), batch.deleted)
        if newer is not None:
            yield from newer.pieces(part.rows_per_piece)

    def _load_piece(self, part: TablePart) -> _Piece:
        assert part.source
        limit = part.rows_per_piece * BUCKETS // self._state.placement.buckets[self._shard]
        ids = part.source.ids_from(self._cursors[part], min(limit, limits.IDS_PER_CALL))
        mine = ids[self._own(ids)]
        if len(mine) > part.rows_per_piece:
            mine = mine[: part.rows_per_piece]
            self._cursors[part] = int(mine[-1]) + 1
        elif len(ids) == min(limit, limits.IDS_PER_CALL) and ids[-1] < MAX_ID:
            self._cursors[part] = int(ids[-1]) + 1
        else:
            del self._cursors[part]
        ended = not any(source in self._cursors for source in part.table.sources)
        return self._read(part, mine, ends_load=ended)

    def _read(self, part: TablePart, ids: Ids, *, ends_load: bool = False) -> _Piece:
        assert part.source and self._round
        if not len(ids):
            return _Piece(part.table, ends_load=ends_load)
        batch = part.source.read(ids)
        batch.check(part.table.schema)
        if len(batch) and batch.steps.max() > (self._round.step or 0):
            self._round.settled = False  # training went on after the flush
        batch, withheld = screen(part.table.schema, batch)
        if len(withheld) or len(part.refused):
            with self._state.lock:
                part.note_refusals(batch, withheld)
                self._state.rows_refused += len(withheld)
        return _Piece(part.table, batch, withheld, ends_load)

    def _own(self, ids: Ids) -> Ids | slice:
        return self._state.placement.split(ids)[self._shard]
