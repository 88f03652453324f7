"""`Stream`: what a user can ask of a model that streams."""

import time
from collections import deque
from types import TracebackType
from typing import Self

from ps_client import RowSource
from ps_core.errors import ConflictError, InvalidInputError, NotReadyError, PSError
from ps_core.names import check_name
from trainer_hooks.base.options import StreamOptions, is_seconds
from trainer_hooks.streaming.pump import Pump
from trainer_hooks.streaming.stats import StreamStats
from trainer_hooks.streaming.verify import Stretch, Verification, compare


class Stream:
    """Keeps the server's copy of some tables up to date. `attach` makes one.

    It has no thread and no connection until the first training update or `flush`. Call its
    methods from the training thread, between steps; `stats` may be called from anywhere.
    """

    def __init__(self, pump: Pump) -> None:
        self._pump = pump

    @property
    def options(self) -> StreamOptions:
        return self._pump.options

    @property
    def address(self) -> str:
        return self._pump.client.address

    @property
    def model_name(self) -> str:
        return self._pump.client.model

    @property
    def run(self) -> str:
        return self._pump.run

    @property
    def step(self) -> int:
        return self._pump.clock.step

    @property
    def started(self) -> bool:
        return self._pump.started

    @property
    def closed(self) -> bool:
        return self._pump.closed

    @property
    def error(self) -> PSError | None:
        """The error that has ended streaming for good, if any."""
        return self._pump.error

    def set_step(self, step: int) -> None:
        """Say which step has just ended, as on resuming. Give the same on every rank."""
        self._pump.set_step(step)

    def resend(self) -> None:
        """Send all of this rank's rows again, after a change that no hook can see."""
        self._pump.resend(self._pump.parts)

    def flush(self, timeout: float | None = None) -> None:
        """Return once the server has acknowledged all of this rank's changes.

        It is no collective, but the server has the whole model only once every rank has called it.
        """
        self._pump.flush(self._limit(timeout))

    def close(self, timeout: float | None = None) -> None:
        """Flush, unless it never started; give up the tables; remove all hooks. No collective."""
        self._pump.close(self._limit(timeout))

    def verify(self, *, repair: bool = False, timeout: float | None = None) -> Verification:
        """Compare this rank's rows with the server's. No collective: call it on each rank.

        A running stream is flushed first. With `repair`, the rows that differ are sent again.
        """
        if repair or (self.started and not self.closed):
            self._flush_until_loaded(timeout)
        found, final = Verification(), Verification()
        with self._pump.connect() as client:  # the stream's own may be closed
            stretches: list[RowSource] = []
            for part, ids in compare(found, client, self._pump.parts):
                if repair:
                    self._pump.writer.mark(part, ids)
                    stretches.append(Stretch(part, int(ids.min()), int(ids.max())))
            if not repair or found.ok:
                return found
            unmatched = [part for part in self._pump.parts if part.schema.name in found.unmatched]
            self._pump.resend(unmatched)
            self._flush_until_loaded(timeout)
            deque(compare(final, client, [*stretches, *unmatched]), maxlen=0)
        final.repaired = found.differing
        return final

    def snapshot(self, name: str, timeout: float | None = None) -> int:
        """Flush, and save the model on the server under `name`. Returns the step.

        A collective: every rank must call it, at the same step.
        """

        def prepare() -> None:
            check_name(name, "snapshot")
            self.flush(timeout)

        def create() -> None:
            if self._pump.ranks.rank == 0:
                self._flush_until_loaded(timeout)
                self._pump.client.create_snapshot(name)

        with self._pump.sending:
            self._pump.ranks.together(prepare)
            steps = self._pump.ranks.gather(self.step)
            if len(set(steps)) > 1:
                raise ConflictError(
                    f"the ranks are at steps {steps}, so snapshot {name!r} was not taken; "
                    "call snapshot() at the same step on all of them"
                )
            self._pump.ranks.together(create)
        return self.step

    def stats(self) -> StreamStats:
        return self._pump.stats()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        else:
            self._pump.close_and_log()

    def _limit(self, timeout: float | None) -> float:
        if timeout is None:
            return self.options.timeout
        if not is_seconds(timeout):
            raise InvalidInputError(f"timeout must be 0 or more seconds, not {timeout!r}")
        return timeout

    def _flush_until_loaded(self, timeout: float | None) -> None:
        """Until every rank's full send ends, the server keeps an earlier run's rows."""
        timeout = self._limit(timeout)
        self.flush(timeout)
        deadline = time.monotonic() + timeout
        mine = {part.schema.name for part in self._pump.parts}
        client = self._pump.client
        while loading := [t.name for t in client.tables() if t.loading and t.name in mine]:
            if time.monotonic() > deadline:
                raise NotReadyError(
                    f"table {loading[0]!r} is still loading after {timeout:g} s; "
                    "check that every rank has trained or flushed"
                )
            time.sleep(0.05)
