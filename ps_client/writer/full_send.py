"""`FullSend`: how far one source has been sent to one shard. The writer's lock guards it.

A large full send into an empty table goes to the shard's table files without passing through its
log. A crash would lose the rows that have yet to reach those files. So the send remembers where
they begin, goes back there on a new connection, and does not end while there are any.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from ps_client.writer.repair import Repair
from ps_core.arrays import MAX_ID, MIN_ID, NO_IDS, Ids

END = MAX_ID + 1


class _Unlogged(NamedTuple):
    sequence: int
    """The sequence number of the batch that has the rows."""
    first_id: int


@dataclass(eq=False)
class FullSend:
    repair: Repair | None = None
    next_id: int = MIN_ID
    """The next id to read, from the source or from what a repair has found. `END` once done."""
    reached: int = MIN_ID
    """The highest that `next_id` has been."""
    sent_ahead: Ids = field(default_factory=lambda: NO_IDS)
    """Ascending ids that the last round has sent, and so need not go again."""
    _unwritten: deque[_Unlogged] = field(default_factory=deque)
    """The shard's memory bounds these, since it writes them out to make room."""

    @property
    def needs_search(self) -> bool:
        """Whether it is a repair that has sent all the ids that it has found so far."""
        repair = self.repair
        if not repair or repair.ended:
            return False
        return not len(repair.found) or repair.found[-1] < self.next_id

    @property
    def may_skip_log(self) -> bool:
        """Rows that go a second time are logged, so that repeated breaks cannot stop a send."""
        return not self.repair and self.next_id == self.reached

    @property
    def unsafe_from(self) -> int:
        """The first id whose row has yet to go, or may have to go again."""
        return self._unwritten[0].first_id if self._unwritten else self.next_id

    @property
    def awaits_write_back(self) -> bool:
        return self.next_id == END and bool(self._unwritten)

    @property
    def has_ended(self) -> bool:
        return self.unsafe_from == END

    def advance(self, next_id: int | None, unlogged_in: int | None) -> None:
        """The rows below `next_id` have been read. If they skip the log, name their batch."""
        if unlogged_in is not None:
            self._unwritten.append(_Unlogged(unlogged_in, self.next_id))
        self.next_id = END if next_id is None else next_id
        self.reached = max(self.reached, self.next_id)

    def note_written(self, sequence: int) -> None:
        while self._unwritten and self._unwritten[0].sequence <= sequence:
            self._unwritten.popleft()

    def rewind(self) -> None:
        self.next_id = self.unsafe_from
        self._unwritten.clear()
