"""When each writer was last heard from, and which runs wait for which.

None of it is stored, so every lease is counted afresh when the server starts. The event loop
and the committer each change their own dictionaries a key at a time, and so need no lock.
"""

import time
from collections import Counter
from collections.abc import Container, Iterator
from contextlib import contextmanager

from ps_server.state.entries import Run
from ps_server.v1 import store_pb2 as pb

RunKey = tuple[str, str]
"""A model's name and a run's."""

_WAIT_SECONDS = 5.0
"""A run that waits asks again each second."""
_MAX_WAITS = 4096


class Leases:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._started = time.monotonic()
        # Only the event loop changes these two, except in `keep_only`.
        self._heard: dict[str, float] = {}
        self._held_back: Counter[str] = Counter()
        # Only the committer changes these two.
        self._joined: dict[str, float] = {}
        self._waits: dict[RunKey, tuple[RunKey, float]] = {}

    @contextmanager
    def attending(self, writer: str) -> Iterator[None]:
        """Count the writer as live during the block, in which the shard keeps it waiting."""
        self._held_back[writer] += 1
        try:
            yield
        finally:
            if writer in self._joined:
                self._heard[writer] = time.monotonic()
            self._held_back[writer] -= 1
            if not self._held_back[writer]:
                del self._held_back[writer]

    def note_hello(self, writer: str, *, new: bool) -> None:
        """Call this on the committer when a writer that is in the catalog says Hello."""
        self._joined.setdefault(writer, time.monotonic() if new else 0)

    def renew(self, writer: str) -> None:
        """Call this on the committer to give a moved model's writer time to find this shard."""
        self._joined[writer] = time.monotonic()

    def note_wait(self, run: RunKey, rival: RunKey) -> None:
        self._waits.pop(run, None)
        self._waits[run] = (rival, time.monotonic())
        if len(self._waits) > _MAX_WAITS:
            del self._waits[next(iter(self._waits))]

    def keep_only(self, writers: Container[str]) -> None:
        """Call this on the committer to forget the writers that the catalog has forgotten."""
        for times in (self._joined, self._heard):
            for writer in [writer for writer in list(times) if writer not in writers]:
                del times[writer]

    def idle_seconds(self, writer: str) -> float:
        return 0 if writer in self._held_back else time.monotonic() - self._last_contact(writer)

    def is_live(self, writer: pb.Writer) -> bool:
        return not writer.closed and self.idle_seconds(writer.id) < self.seconds

    def is_connected(self, writer: pb.Writer) -> bool:
        """True if the writer is live, and has said Hello since the server started."""
        return writer.id in self._joined and self.is_live(writer)

    def holds(self, run: Run | None) -> bool:
        return run is not None and not run.entry.fenced and any(map(self.is_live, run.writers))

    def waits_for(self, run: RunKey, other: RunKey) -> bool:
        """True if `run` waits for a table of `other`, directly or through further runs."""
        for _ in self._waits:
            run, since = self._waits.get(run, (run, -_WAIT_SECONDS))
            if time.monotonic() - since >= _WAIT_SECONDS:
                break
            if run == other:
                return True
        return False

    def replaced(self, writers: tuple[pb.Writer, ...]) -> list[pb.Writer]:
        """The dead writers of one rank that were last heard from before a successor joined."""
        newest = max(self._joined.get(writer.id, 0) for writer in writers)
        return [w for w in writers if not self.is_live(w) and self._last_contact(w.id) < newest]

    def _last_contact(self, writer: str) -> float:
        return max(self._heard.get(writer, self._started), self._joined.get(writer, 0))
