"""Turning a shard's tray into batches, on that shard's link thread.

A round sends all that waited when it began, so its last batch can say which step is delivered. Full
sends are spread over many rounds, and no step is delivered until they end.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ps_client.sending.desk import Desk
from ps_client.sending.lanes import PIECE_BYTES, HeldTable, Lane, screen
from ps_client.sending.outbox import Outbox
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
    ticket: int = 0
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
    ticket: int
    quiet: bool
    left: int
    """Roughly how many rows it has yet to send."""


class Rounds:
    """Only the link's thread calls the methods. Others may read the properties."""

    def __init__(self, desk: Desk, shard: int, early: Outbox | None) -> None:
        self._desk = desk
        self._shard = shard
        self._tray = desk.trays[shard]
        self._early = early
        self._pulse = -1
        self._round: _Round | None = None
        self._concluded: tuple[int | None, int] | None = None
        self.loads: dict[HeldTable, int] = {}
        """For each table claimed on this shard, the number of its last load."""
        self._cursors: dict[Lane, int] = {}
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
        return {lane.table for lane in list(self._cursors)}

    def is_due(self) -> bool:
        return bool(self._round or self._cursors or self._pulse != self._desk.pulse)

    def is_worth_waiting(self) -> bool:
        """Whether the next round would be one small batch, which more calls may yet fill."""
        small = self._tray.outbox.memory < PIECE_BYTES and not self._tray.outbox.dirty_count
        return small and not self._round and not self._cursors

    def take_claims(self) -> list[HeldTable]:
        """Begin the loads that were asked for, and return the tables that need a Hello."""
        with self._desk.lock:
            tables = list({**self._tray.to_claim, **self._tray.to_load})
            for table in tables:
                self.loads[table] = self.loads.get(table, 0) + (table in self._tray.to_load)
            for table in self._tray.to_load:
                self._desk.full_sends += 1
                for lane in table.sources:
                    self._cursors[lane] = MIN_ID
                    # The full send will find again whichever rows are still not finite.
                    lane.refused = np.delete(lane.refused, self._own(lane.refused))
            self._tray.to_claim.clear()
            self._tray.to_load.clear()
        if self._cursors:
            self._load_since = self._load_since or time.monotonic()
        return tables

    def start_over(self) -> None:
        """The shard has lost data, so send again all that can be read again."""
        with self._desk.lock:
            for table in self.loads:
                if table.sources:
                    self._desk.load(table, [self._tray])
        self._concluded, self._pulse = None, -1

    def begin(self) -> list[HeldTable]:
        """Begin a round unless one is under way. The tables returned must be claimed first."""
        if self._round:
            return []
        desk, tray = self._desk, self._tray
        with desk.lock:
            tables = self.take_claims()
            outbox, tray.outbox = tray.outbox, Outbox()
            ending, tray.to_end = list(tray.to_end), {}
            self._pulse = desk.pulse
            early, self._early = self._early, None
            since = (early and early.since) or outbox.since or time.monotonic()
            left = outbox.count + (early.count // len(desk.trays) if early else 0)
            pieces = self._pieces(early, outbox, ending)
            self._round = _Round(pieces, since, desk.step, desk.ticket, desk.quiet, left)
            desk.lock.notify_all()  # there is room again
        return tables

    def abandon(self) -> None:
        """Let go of all rows, and so of the files that they have spilled to."""
        self._early, self._tray.outbox.spill = None, None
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
            if self._concluded != (current.step, current.ticket):
                return self._conclude(current, outgoing)
        return outgoing if outgoing.changes else None

    def _conclude(self, current: _Round, outgoing: Outgoing) -> Outgoing:
        self._concluded = (current.step, current.ticket)
        with self._desk.lock:
            refused = any(len(lane.refused) for table in self.loads for lane in table.lanes)
        outgoing.ticket = current.ticket
        outgoing.head.flushed = current.quiet and not refused
        if current.step is not None:
            outgoing.head.step = current.step
        return outgoing

    def _pieces(
        self, early: Outbox | None, outbox: Outbox, ending: list[HeldTable]
    ) -> Iterator[_Piece]:
        try:
            if early:
                yield from self._drain(early, shared=True)
            yield from self._drain(outbox, shared=False)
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

    def _drain(self, outbox: Outbox, *, shared: bool) -> Iterator[_Piece]:
        for lane, ids in outbox.withheld.items():
            ids, step = ids[self._own(ids)], lane.rows_per_piece
            for start in range(0, len(ids), step):
                yield _Piece(lane.table, withheld=ids[start : start + step])
        for lane in dict.fromkeys([*(outbox.spill.lanes if outbox.spill else ()), *outbox.rows]):
            self.handed_over.add(lane.table.schema.name)
            for batch in self._handed_rows(outbox, lane):
                if shared:
                    batch = batch.take(
                        self._own(batch.ids), batch.deleted[self._own(batch.deleted)]
                    )
                yield _Piece(lane.table, batch)
        for lane, backlog in outbox.dirty.items():
            ids = backlog.ids()
            if lane in self._cursors:
                ids = ids[ids < self._cursors[lane]]  # the full send will come to the others
            ids, step = ids[self._own(ids)] if shared else ids, lane.rows_per_piece
            for start in range(0, len(ids), step):
                yield self._read(lane, ids[start : start + step])

    def _handed_rows(self, outbox: Outbox, lane: Lane) -> Iterator[RowBatch]:
        chunks = outbox.rows[lane].chunks if lane in outbox.rows else ()
        newer = RowBatch.coalesce(chunks) if len(chunks) > 1 else next(iter(chunks), None)
        if outbox.spill:
            outdated = NO_IDS if newer is None else np.sort(np.append(newer.ids, newer.deleted))
            for batch in outbox.spill.read(lane, lane.rows_per_piece):
                yield batch.take(~is_among(batch.ids, outdated), batch.deleted)
        if newer is not None:
            yield from newer.pieces(lane.rows_per_piece)

    def _load_piece(self, lane: Lane) -> _Piece:
        assert lane.source
        limit = lane.rows_per_piece * BUCKETS // self._desk.placement.buckets[self._shard]
        ids = lane.source.ids_from(self._cursors[lane], min(limit, limits.IDS_PER_CALL))
        mine = ids[self._own(ids)]
        if len(mine) > lane.rows_per_piece:
            mine = mine[: lane.rows_per_piece]
            self._cursors[lane] = int(mine[-1]) + 1
        elif len(ids) == min(limit, limits.IDS_PER_CALL) and ids[-1] < MAX_ID:
            self._cursors[lane] = int(ids[-1]) + 1
        else:
            del self._cursors[lane]
        ended = not any(source in self._cursors for source in lane.table.sources)
        return self._read(lane, mine, ends_load=ended)

    def _read(self, lane: Lane, ids: Ids, *, ends_load: bool = False) -> _Piece:
        assert lane.source and self._round
        if not len(ids):
            return _Piece(lane.table, ends_load=ends_load)
        batch = lane.source.read(ids)
        batch.check(lane.table.schema)
        if len(batch) and batch.steps.max() > (self._round.step or 0):
            self._round.quiet = False  # training went on after the flush
        batch, withheld = screen(lane.table.schema, batch)
        if len(withheld) or len(lane.refused):
            with self._desk.lock:
                lane.note_refusals(batch, withheld)
                self._desk.rows_refused += len(withheld)
        return _Piece(lane.table, batch, withheld, ends_load)

    def _own(self, ids: Ids) -> Ids | slice:
        return self._desk.placement.split(ids)[self._shard]
