"""`Batcher`: reads the rows of one shard's rounds and full sends, and packs them into batches.

It belongs to that shard's link thread, and takes the writer's lock only to note how far it is.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain

from ps_client.connection import Endpoint
from ps_client.writer.cut import Cut
from ps_client.writer.full_send import END, FullSend
from ps_client.writer.reads import LaneRead, read_all, split
from ps_client.writer.repair import Repair, search_together
from ps_client.writer.shard_queue import Report, Round, ShardQueue
from ps_client.writer.state import WriterState
from ps_client.writer.tables import HeldTable, Lane, non_finite_error, screen
from ps_core import framing, limits
from ps_core.arrays import MAX_ID, MIN_ID, NO_IDS, Ids, is_among
from ps_core.batch import RowBatch
from ps_core.errors import PSError
from ps_core.placement import BUCKETS
from ps_core.v1 import service_pb2 as rpc

_PIECES_PER_BATCH = 256
_FULL_SEND_SHARE = 1 / 3
"""After a round, full sends get this much of its size, so fresh rows cannot starve them."""
LOGGED_BYTES = 32 * limits.MIB
"""Full sends skip the log only after this much. For less, logging is quicker than a write-back."""


@dataclass(frozen=True)
class _Piece:
    table: HeldTable
    load: int
    batch: RowBatch | None = None
    withheld: Ids = field(default_factory=lambda: NO_IDS)
    ends_load: bool = False
    unlogged: bool = False

    @property
    def count(self) -> int:
        changed = 0 if self.batch is None else len(self.batch) + len(self.batch.deleted)
        return changed + len(self.withheld)

    @property
    def size(self) -> int:
        """Its bytes, counting a column slice as an entire row, as the server does."""
        return self.count * self.table.schema.row_bytes


@dataclass
class Outgoing:
    """A batch, and what its acknowledgement will mean."""

    head: rpc.Batch = field(default_factory=rpc.Batch)
    changes: framing.Parts = field(default_factory=list)
    report: Report | None = None
    cut: Cut | None = None
    ends_load: bool = False
    nbytes: int = 0
    rows: int = 0
    deleted: int = 0

    @property
    def holds_stream(self) -> bool:
        """True if the shard has slow work to do before it answers this batch, or reads another."""
        return bool(self.cut) or self.head.write_back

    def add(self, piece: _Piece) -> None:
        change = rpc.Change(
            table=piece.table.schema.name,
            load=piece.load,
            ends_load=piece.ends_load,
            withheld=piece.withheld.tobytes(),
            unlogged=piece.unlogged,
        )
        if piece.batch is None:
            encoded: framing.Parts = [change.SerializeToString()]
        else:
            encoded = framing.with_rows(change, piece.batch)
            self.nbytes += piece.batch.nbytes
            self.rows += len(piece.batch)
            self.deleted += len(piece.batch.deleted)
        self.changes += framing.field(rpc.Batch.CHANGES_FIELD_NUMBER, encoded)
        self.ends_load |= piece.ends_load

    def request(self) -> bytes:
        batch = [self.head.SerializeToString(), *self.changes]
        return b"".join(framing.field(rpc.WriteRequest.BATCH_FIELD_NUMBER, batch))


class Batcher:
    def __init__(self, state: WriterState, queue: ShardQueue, batch_bytes: int) -> None:
        self._state = state
        self._queue = queue
        self._batch_bytes = batch_bytes
        # Each generator is where it left off. That of the full sends may have read ahead, so it is
        # dropped when a round begins, whose rows it would otherwise overwrite with older ones.
        self._round_pieces: Iterator[_Piece] | None = None
        self._full_send_pieces: Iterator[_Piece] | None = None
        self._full_send_credit = 0.0
        self._full_send_bytes = 0
        self._sequence = 0
        """The sequence number of the batch that is being packed."""
        self._newest_step = 0
        """The highest step of the rows read since the last round began."""
        self._may_be_ahead = False
        """Sources have been read since the last report that found them at rest."""
        self._reported: tuple[int | None, int] | None = None
        """The last step and flush that were reported, or None if rows have been sent since."""
        self.read_error: PSError | None = None
        """Why a read waits to be repeated."""
        self.handed_over: set[str] = set()
        """Tables of which the shard has rows that cannot be read again."""

    @property
    def owes_full_send(self) -> bool:
        """Whether a full send has its turn before the next round."""
        return bool(self._queue.full_sends) and self._full_send_credit > 0

    def reset(self) -> None:
        """For a new connection, to a shard that may have lost unlogged rows or the last report.

        Needs the lock.
        """
        self._full_send_pieces = self._reported = None
        for send in self._queue.full_sends.values():
            send.rewind()

    def abandon(self) -> None:
        """Let go of all rows, and so of the files that they have spilled to."""
        self._round_pieces = self._full_send_pieces = None

    def begin(self) -> None:
        """Take up the first round in the queue, if there is one. Needs the lock."""
        if self._round_pieces is None and self._queue.rounds:
            self._round_pieces = self._pieces_of(self._queue.rounds[0])
            self._full_send_pieces, self._full_send_credit, self._newest_step = None, 1, 0

    def idle_repairs(self) -> list[FullSend]:
        """The repairs that must search for more ids, if one of them is next. Needs the lock."""
        sends = self._queue.full_sends.values()
        if self._queue.rounds or not sends or not next(iter(sends)).needs_search:
            return []
        return [send for send in sends if send.needs_search]

    def search(self, idle: list[FullSend], shard: Endpoint, model: str) -> None:
        """Look for more ids for the first of these repairs, and perhaps for others."""
        self._full_send_pieces, self._full_send_credit = None, 0
        sends = {send.repair: send for send in idle if send.repair}
        with self._state.lock:
            repairs = (send.repair for send in self._queue.full_sends.values())
            held = sum(len(repair.found) for repair in repairs if repair and repair not in sends)

        def search(repair: Repair) -> None:
            repair.search(shard, model)
            sends[repair].next_id = MIN_ID
            self._state.note_work()

        search_together(list(sends), search, held)

    def next_batch(self, sequence: int) -> Outgoing | None:
        """The batch that will get this sequence number, or None if there is nothing to say yet."""
        outgoing, size, self._sequence = Outgoing(), 0, sequence
        for count in range(_PIECES_PER_BATCH):
            if size >= self._batch_bytes or not (piece := self._next_piece(first=not count)):
                break
            outgoing.add(piece)
            self._reported = None
            size += piece.size
        self._add_report(outgoing)
        if outgoing.changes or outgoing.report:
            return outgoing
        with self._state.lock:
            sends = self._queue.full_sends.values()
            is_due = sends and all(send.awaits_write_back for send in sends)
        return Outgoing(rpc.Batch(write_back=True)) if is_due else None

    def _next_piece(self, *, first: bool) -> _Piece | None:
        queue = self._queue
        try:
            if self._round_pieces and (piece := next(self._round_pieces, None)):
                self._full_send_credit += piece.size * _FULL_SEND_SHARE
                return piece
            self._round_pieces = None
            with self._state.lock:
                if queue.rounds or not (self.owes_full_send or first or not queue.due):
                    return None
            self._full_send_pieces = self._full_send_pieces or self._pieces_of_full_sends()
            if piece := next(self._full_send_pieces, None):
                self._full_send_credit -= piece.size
                self._full_send_bytes += piece.size
            else:
                self._full_send_pieces = None
            return piece
        except PSError as error:
            if error.transient:  # but the rest of the round is lost with its generator
                raise PSError(f"rows could not be read for sending: {error}") from error
            raise

    def _add_report(self, outgoing: Outgoing) -> None:
        queue = self._queue
        with self._state.lock:
            report = queue.report
            if not report or queue.full_sends or (queue.rounds and not report.cut):
                return
            queue.report = None
            refusal = non_finite_error(queue.loads)
            if cut := report.cut:
                if refusal:
                    cut.fail(refusal)
                outgoing.cut = cut
                outgoing.head.cut.CopyFrom(cut.marker())
        if cut or self._reported != (report.step, report.flush):
            self._reported = (report.step, report.flush)
            outgoing.head.flushed = report.settled and not refusal and self._is_at_step(report)
            if report.step is not None:
                outgoing.head.step = report.step
            outgoing.report = report

    def _is_at_step(self, report: Report) -> bool:
        """True if all rows that were sent are of the reported step.

        Training may have gone on since a flush that timed out, or whose shard lost its rows.
        """
        step = report.step or 0
        self._may_be_ahead = self._may_be_ahead and not report.cut and not self._state.at_rest(step)
        return bool(report.cut) or not (self._may_be_ahead or self._newest_step > step)

    def _pieces_of(self, current: Round) -> Iterator[_Piece]:
        for piece in chain(
            self._handed_over(current), self._dirty(current), self._cut_rows(current)
        ):
            with self._state.lock:
                current.left -= piece.count
            yield piece
        for table in current.ending:
            yield _Piece(table, current.loads[table], ends_load=True)
        with self._state.lock:
            self._queue.end_round()

    def _handed_over(self, current: Round) -> Iterator[_Piece]:
        backlog = current.backlog
        for lane, ids in backlog.withheld.items():
            ids, count = ids[self._queue.own(ids)], self._rows_per_piece(lane)
            for start in range(0, len(ids), count):
                load = current.loads[lane.table]
                yield _Piece(lane.table, load, withheld=ids[start : start + count])
        for lane in backlog.row_lanes:
            self.handed_over.add(lane.table.schema.name)
            for batch in backlog.newest_rows(lane, self._rows_per_piece(lane)):
                mine = self._queue.own_rows(batch) if current.shared else batch
                yield _Piece(lane.table, current.loads[lane.table], mine)

    def _dirty(self, current: Round) -> Iterator[_Piece]:
        queue, lock = self._queue, self._state.lock
        with lock:
            unread = dict(current.unread)
        ids: dict[Lane, Ids] = {}
        for lane, dirty in unread.items():
            found = dirty.ids()
            if current.shared:
                found = found[queue.own(found)]
            with lock:
                ids[lane] = queue.leave_to_full_send(lane, current.loads[lane.table], found)
        reads = (r for lane in ids for r in split(lane, ids[lane], self._rows_per_piece(lane)))
        for read, batch in read_all(reads, self._pause):
            lane, load = read.lane, current.loads[read.lane.table]
            with lock:
                if lane not in current.unread:
                    return  # a cut has copied these rows, and ours may be newer than it
                if read.next_id is not None:
                    current.next_ids[lane] = read.next_id
                else:
                    del current.unread[lane]
                    if lane in queue.full_sends and load == queue.loads[lane.table]:
                        queue.full_sends[lane].sent_ahead = ids[lane]
            yield self._screened(lane, load, batch)

    def _cut_rows(self, current: Round) -> Iterator[_Piece]:
        queue = self._queue
        for lane, batch in current.copy:
            count = self._rows_per_piece(lane) * BUCKETS // queue.placement.buckets[queue.shard]
            for piece in batch.pieces(count):
                yield self._screened(lane, current.loads[lane.table], queue.own_rows(piece))

    def _pieces_of_full_sends(self) -> Iterator[_Piece]:
        queue, lock = self._queue, self._state.lock
        with lock:
            sends = {lane: s for lane, s in queue.full_sends.items() if not s.awaits_write_back}
            loads = queue.loads
        for read, batch in read_all(self._reads_of(sends), self._pause):
            lane, send = read.lane, sends[read.lane]
            is_worthwhile = len(batch) > 0 and self._full_send_bytes >= LOGGED_BYTES
            with lock:
                if lane not in queue.full_sends:
                    return  # as in `_dirty`
                unlogged = is_worthwhile and lane.table in queue.filling and send.may_skip_log
                send.advance(read.next_id, self._sequence if unlogged else None)
                if send.has_ended:
                    del queue.full_sends[lane]
                ended = not any(source in queue.full_sends for source in lane.table.sources)
            piece = self._screened(lane, loads[lane.table], batch)
            yield replace(piece, ends_load=ended, unlogged=unlogged)

    def _reads_of(self, sends: dict[Lane, FullSend]) -> Iterator[LaneRead]:
        for lane, send in sends.items():
            if not (repair := send.repair):
                reads = self._scan(lane, send.next_id)
            else:
                ids = repair.found[repair.found >= send.next_id]
                reads = split(lane, ids, self._rows_per_piece(lane))
                if not repair.ended:
                    reads = (replace(read, next_id=int(read.ids[-1]) + 1) for read in reads)
                elif not len(ids):
                    reads = iter([LaneRead(lane, NO_IDS, None)])
            for read in reads:
                yield replace(read, ids=read.ids[~is_among(read.ids, send.sent_ahead)])
            if repair and not repair.ended:
                return

    def _scan(self, lane: Lane, first: int | None) -> Iterator[LaneRead]:
        """This shard's ids in a source, from `first` on."""
        assert lane.source
        queue, count = self._queue, self._rows_per_piece(lane)
        limit = min(count * BUCKETS // queue.placement.buckets[queue.shard], limits.IDS_PER_CALL)
        while first is not None:
            ids = lane.source.ids_from(first, limit) if first < END else NO_IDS
            mine = ids[queue.own(ids)]
            if len(mine) > count:
                first = int(mine[count])
            else:
                first = int(ids[-1]) + 1 if len(ids) == limit and ids[-1] < MAX_ID else None
            yield LaneRead(lane, mine[:count], first)

    def _pause(self, error: PSError, seconds: float) -> None:
        state, self.read_error = self._state, error
        state.report(error)
        with state.lock:
            if state.lock.wait_for(lambda: state.stopped, seconds):
                raise error
        self.read_error = None

    def _screened(self, lane: Lane, load: int, batch: RowBatch) -> _Piece:
        if not len(batch) and not len(batch.deleted):
            return _Piece(lane.table, load)
        self._may_be_ahead = True
        batch.check(lane.table.schema)
        self._newest_step = max(self._newest_step, int(batch.steps.max(initial=0)))
        batch, withheld = screen(lane.table.schema, batch)
        if len(withheld) or len(lane.refused):
            with self._state.lock:
                lane.note_refusals(batch, withheld)
                self._state.rows_refused += len(withheld)
        return _Piece(lane.table, load, batch, withheld)

    def _rows_per_piece(self, lane: Lane) -> int:
        return min(max(self._batch_bytes // lane.table.schema.row_bytes, 1), lane.rows_per_piece)
