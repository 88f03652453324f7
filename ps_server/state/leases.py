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
        # The event loop's, but for `keep_only`:
        self._heard: dict[str, float] = {}
        self._held_back: Counter[str] = Counter()
        # The committer's:
        self._joined: dict[str, float] = {}
        self._waits: dict[RunKey, tuple[RunKey, float]] = {}

    @contextmanager
    def attending(self, writer: str) -> Iterator[None]:
        """While the shard keeps a writer waiting, the silence is not the writer's."""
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
        """On the committer, for a writer that the catalog has."""
        self._joined.setdefault(writer, time.monotonic() if new else 0)

    def renew(self, writer: str) -> None:
        """On the committer, for a writer that has yet to find this shard."""
        self._joined[writer] = time.monotonic()

    def note_wait(self, run: RunKey, rival: RunKey) -> None:
        self._waits.pop(run, None)
        self._waits[run] = (rival, time.monotonic())
        if len(self._waits) > _MAX_WAITS:
            del self._waits[next(iter(self._waits))]

    def keep_only(self, writers: Container[str]) -> None:
        """On the committer. A writer that the catalog has forgotten makes no more calls."""
        for times in (self._joined, self._heard):
            for writer in [writer for writer in list(times) if writer not in writers]:
                del times[writer]

    def idle_seconds(self, writer: str) -> float:
        return 0 if writer in self._held_back else time.monotonic() - self._last_contact(writer)

    def is_live(self, writer: pb.Writer) -> bool:
        return not writer.closed and self.idle_seconds(writer.id) < self.seconds

    def is_connected(self, writer: pb.Writer) -> bool:
        """True if it is live, and has said Hello since the server started."""
        return writer.id in self._joined and self.is_live(writer)

    def holds(self, run: Run | None) -> bool:
        return run is not None and not run.entry.fenced and any(map(self.is_live, run.writers))

    def waits_for(self, run: RunKey, other: RunKey) -> bool:
        """Whether it waits for the other's tables, or for those of a run that does."""
        for _ in self._waits:
            run, since = self._waits.get(run, (run, -_WAIT_SECONDS))
            if time.monotonic() - since >= _WAIT_SECONDS:
                break
            if run == other:
                return True
        return False

    def replaced(self, writers: tuple[pb.Writer, ...]) -> list[pb.Writer]:
        """Of one rank's writers, those that have gone and after whose last word another joined."""
        newest = max(self._joined.get(writer.id, 0) for writer in writers)
        return [w for w in writers if not self.is_live(w) and self._last_contact(w.id) < newest]

    def _last_contact(self, writer: str) -> float:
        return max(self._heard.get(writer, self._started), self._joined.get(writer, 0))
