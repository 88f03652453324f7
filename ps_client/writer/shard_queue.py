"""`ShardQueue`: all the work that a writer has for one shard. The writer's lock guards it.

Changes gather in the backlog. Sealing makes a round of them, which ends with a report of the step
that it delivers. Full sends go on between rounds, and hold the reports back until they end.
"""

import time
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from ps_client.dirty import DirtyIds
from ps_client.writer.backlog import Backlog
from ps_client.writer.cut import Cut
from ps_client.writer.cut_rows import CutRows
from ps_client.writer.full_send import FullSend
from ps_client.writer.repair import Baseline, Repair
from ps_client.writer.tables import HeldTable, Lane
from ps_core.arrays import MIN_ID, NO_IDS, Ids
from ps_core.batch import RowBatch
from ps_core.errors import PSError
from ps_core.placement import Placement

Tables = dict[HeldTable, None]
"""A set that keeps its order."""


@dataclass(frozen=True)
class Report:
    """The step to tell the shard, after a round and all full sends begun by then are sent."""

    step: int | None
    flush: int
    """The number of the last flush that it completes."""
    settled: bool
    since: float
    """When the oldest change that it covers came."""
    cut: Cut | None = None


@dataclass(eq=False)
class Round:
    backlog: Backlog
    """Its rows. Nothing is added to it, so links read it without the lock."""
    unread: dict[Lane, DirtyIds]
    ending: list[HeldTable]
    """Tables whose load ends with this round."""
    loads: Mapping[HeldTable, int]
    report: Report | None
    left: int
    """Roughly how many rows it has yet to send."""
    copy: CutRows = field(default_factory=CutRows)
    """What a cut has read, for all shards."""
    shared: bool = False
    """It has other shards' rows too."""
    next_ids: dict[Lane, int] = field(default_factory=dict)
    """For each lane in `unread` that is partly read, the first id that is still unread."""


class ShardQueue:
    def __init__(self, placement: Placement, shard: int) -> None:
        self.placement = placement
        self.shard = shard

        # What callers have asked for, and no round has taken.
        self.backlog = Backlog()
        self.to_claim: Tables = {}
        """Tables that are new, or have a new schema."""
        self.to_load: Tables = {}
        """Tables whose full send begins with the next round."""
        self.to_resend: Tables = {}
        """Tables whose full send waits for the current full sends to end. If it restarted them, a
        writer that cannot keep up would never deliver a step."""
        self.to_end: Tables = {}
        """Tables whose replacement has been handed over in full."""
        self.repaired: set[HeldTable] = set()
        """Tables whose loads are repairs. After one, the shard takes no other kind."""
        self._baselines: dict[Lane, Baseline] = {}
        """For repairs in `to_load`: what the source equals, but for its dirty ids."""
        self.declined: Cut | None = None
        """The last cut that this rank could not join, of which the shard has yet to hear."""
        self.since: float | None = None
        """When the oldest change came that no report covers."""
        self.due = True
        """A round has been asked for."""

        # What is under way.
        self.loads: Mapping[HeldTable, int] = {}
        """For each table claimed, the number of its last load. Replaced, so rounds can share it."""
        self.unannounced: Tables = {}
        """Tables that need a Hello before the next batch."""
        self.rounds: deque[Round] = deque()
        self.full_sends: dict[Lane, FullSend] = {}
        self.filling: set[HeldTable] = set()
        """Tables that were empty on the shard when their full send began."""
        self.report: Report | None = None
        """The report of the rounds that have ended, which waits for the full sends."""
        self.report_skipped = False
        """The last round had no report, because of `to_resend`."""
        self.cut: Cut | None = None
        """The cut whose marker the shard has yet to answer. No round or load may begin before."""
        self.loads_begun = 0

    def own(self, ids: Ids) -> Ids | slice:
        """The positions of this shard's ids. It needs no lock."""
        return self.placement.split(ids)[self.shard]

    def own_rows(self, batch: RowBatch) -> RowBatch:
        return batch.take(self.own(batch.ids), batch.deleted[self.own(batch.deleted)])

    def touch(self) -> None:
        """Note that a change now waits, from which the lag is counted."""
        self.since = self.since or time.monotonic()

    def load(self, table: HeldTable, *, at_once: bool) -> None:
        """Plan a full send, which covers the ids that are dirty so far."""
        self.touch()
        self.backlog.drop_dirty(table)
        for lane in table.lanes:
            self._baselines.pop(lane, None)
        if at_once or table in self.to_load:
            self.to_resend.pop(table, None)
            self.to_load[table] = None
        else:
            self.to_resend[table] = None

    def repair(self, lane: Lane, since: Baseline | None) -> None:
        self.touch()
        self.repaired.add(lane.table)
        self.to_load[lane.table] = None
        if since is not None:
            self._baselines[lane] = since

    def begin_claims(self) -> None:
        """Take up the new tables, and begin the loads that are planned."""
        if not (tables := {**self.to_claim, **self.to_load}):
            return
        numbers = {table: self.loads.get(table, 0) + (table in self.to_load) for table in tables}
        self.loads = {**self.loads, **numbers}
        self.unannounced |= tables
        self.loads_begun += len(self.to_load)
        for table in self.to_load:
            for lane in table.sources:
                self.full_sends[lane] = self._full_send(lane, self._baselines.pop(lane, None))
                # The full send will find again whichever rows are still not finite.
                lane.refused = np.delete(lane.refused, self.own(lane.refused))
        self.to_claim, self.to_load, self.due = {}, {}, True

    def _full_send(self, lane: Lane, since: Baseline | None) -> FullSend:
        assert lane.source
        if lane.table not in self.repaired:
            return FullSend()
        return FullSend(Repair(lane.source, since, self.own, self.shard))

    def seal(self, step: int | None, flush: int, settled: bool, *, resend: bool) -> Round:
        """Make a round of all that waits. With `resend`, the tables in `to_resend` begin too."""
        if resend:
            self.to_load, self.to_resend = self.to_load | self.to_resend, {}
        self.begin_claims()
        report = None
        if not self.to_resend:
            report, self.since = Report(step, flush, settled, self.since or time.monotonic()), None
        backlog, self.backlog = self.backlog, Backlog()
        unread, ending = dict(backlog.dirty), list(self.to_end)
        self.rounds.append(Round(backlog, unread, ending, self.loads, report, backlog.count))
        self.to_end, self.due, self.report_skipped = {}, False, report is None
        return self.rounds[-1]

    def unread(self) -> Iterator[tuple[Lane, Ids]]:
        """The dirty ids whose rows have not been read, in rounds or not."""
        for each in self.rounds:
            for lane, dirty in each.unread.items():
                ids = dirty.ids()
                yield lane, ids[ids >= each.next_ids.get(lane, MIN_ID)]
        yield from ((lane, dirty.ids()) for lane, dirty in self.backlog.dirty.items())

    def leave_to_full_send(self, lane: Lane, load: int, ids: Ids) -> Ids:
        """Of ascending dirty ids, those that a round must send.

        Rows that a table's first full send has yet to reach are left to it. If they overtook it,
        the shard would have to rewrite the full send's files around them.
        """
        send, table = self.full_sends.get(lane), lane.table
        if not send or send.repair or table not in self.filling or load != self.loads[table]:
            return ids
        send.sent_ahead = NO_IDS
        return ids[ids < send.reached]

    def unsent_from(self) -> dict[Lane, int]:
        """For each source that is to be sent in full, the first id that the shard may lack."""
        planned = {p: MIN_ID for table in self.to_load | self.to_resend for p in table.sources}
        return {lane: send.unsafe_from for lane, send in self.full_sends.items()} | planned

    def seal_cut(self, cut: Cut, flush: int, copy: CutRows) -> None:
        """`copy` has the rows of `unread` and `unsent_from`, and takes their place."""
        last = self.seal(cut.step, flush, True, resend=True)
        assert last.report
        for each in self.rounds:
            each.left -= sum(dirty.count for dirty in each.unread.values())
            each.unread.clear()
        last.left += copy.count // len(self.placement)
        last.ending += dict.fromkeys(lane.table for lane in self.full_sends)
        last.copy, last.report = copy, replace(last.report, cut=cut)
        self.full_sends, self.cut, self.declined = {}, cut, None

    def drop_cut(self, error: PSError) -> None:
        if self.cut:
            self.cut.fail(error)
            self.cut, self.declined = None, self.cut

    def end_round(self) -> None:
        older, newer = self.report, self.rounds.popleft().report
        if older and newer:
            self.report = replace(newer, since=min(older.since, newer.since))
        else:
            self.report = replace(older, settled=False) if older else newer

    def for_shard(self, placement: Placement, shard: int) -> "ShardQueue":
        """One shard's share of this queue, filled and sealed before the fleet was known."""
        queue = ShardQueue(placement, shard)
        queue.loads, queue.loads_begun = self.loads, self.loads_begun
        queue.cut, queue.declined = self.cut, self.declined
        queue.repaired, queue.unannounced = set(self.repaired), dict(self.unannounced)
        for lane, send in self.full_sends.items():
            queue.full_sends[lane] = queue._full_send(
                lane, send.repair.since if send.repair else None
            )
        queue.rounds.extend(
            replace(each, unread=dict(each.unread), left=each.left // len(placement), shared=True)
            for each in self.rounds
        )
        return queue

    def abandon(self) -> None:
        """Let go of the rows on disk, and so of their files."""
        for backlog in (self.backlog, *(each.backlog for each in self.rounds)):
            backlog.spill = None
        for each in self.rounds:
            each.copy = CutRows()

    @property
    def loading(self) -> set[HeldTable]:
        return {*self.to_load, *self.to_resend, *(lane.table for lane in self.full_sends)}

    @property
    def is_repairing(self) -> bool:
        return not self.repaired.isdisjoint(self.loading)

    @property
    def rows_waiting(self) -> int:
        return self.backlog.count + sum(max(each.left, 0) for each in self.rounds)

    @property
    def has_changes(self) -> bool:
        """True if more is unsent than the report of a step or a flush."""
        claims = self.to_claim or self.to_end or self.unannounced or self.loading
        rounds = any(each.backlog.count or each.ending or each.copy.count for each in self.rounds)
        return bool(claims or rounds or self.backlog.count or self.cut)

    def times(self) -> Iterator[float]:
        """When unreported changes came. The time of the oldest is always among these."""
        reports = (self.report, *(each.report for each in self.rounds))
        yield from (report.since for report in reports if report)
        if self.since:
            yield self.since
