"""`Stream`: keeps the server's copy of a rank's tables up to date."""

from collections import deque
from collections.abc import Generator, Mapping
from concurrent.futures import Future
from functools import partial
from types import TracebackType
from typing import Any, Self

from ps_client import RowSource, SnapshotInfo
from ps_core.errors import ConflictError, PSError
from ps_core.names import check_name
from ps_core.tags import encode as encode_tags
from trainer_hooks.base.clock import check_step
from trainer_hooks.base.options import StreamOptions
from trainer_hooks.stream.engine import Engine
from trainer_hooks.stream.stats import StreamStats
from trainer_hooks.stream.step_ends.save_check import Save
from trainer_hooks.stream.verify import Stretch, Verification, compare


class Stream(Engine):
    """Keeps the server's copy of some tables up to date. `attach` makes one.

    It has no thread and no connection until the first training update or `flush`. Call its
    methods from the training thread, between steps; `stats` may be called from anywhere.
    """

    @property
    def options(self) -> StreamOptions:
        return self._options

    @property
    def address(self) -> str:
        return self._client.address

    @property
    def model_name(self) -> str:
        return self._client.model

    @property
    def run(self) -> str:
        return self._writer.run

    @property
    def step(self) -> int:
        return self._clock.step

    @property
    def started(self) -> bool:
        return self._started

    @property
    def closed(self) -> bool:
        return self._closed

    @property
    def error(self) -> PSError | None:
        """The error that has ended streaming, if any. Only a changed model can be changed back."""
        return self._error

    def steps(self, total: int) -> Generator[int, None, None]:
        """The steps from `self.step` up to `total`. Each ends where the loop's body ends.

        See `end_step`, which the body may also call itself. `break` ends the step too.
        """
        self._check_open()
        self._watch_signals()
        return self._steps.iterate(check_step(total), self.end_step)

    def end_step(self) -> None:
        """Say that a step has ended, however many backward passes it had. A collective.

        Snapshots are taken here. From the first call on, SIGTERM lets the step finish, takes a
        snapshot at the same step on all ranks, and only then ends the process.
        """
        self._check_open()
        self._steps.end()
        self._after_update()
        self._steps.save_if_due()
        self._raise_if_unable_to_save()

    def set_step(self, step: int) -> None:
        """Say which step has just ended, as on resuming. Give the same on every rank."""
        if self._clock.marks_steps and step == self._clock.finished() + 1:
            self.end_step()
        elif self._started and (not self._options.count_steps or step == self.step):
            self._clock.set_step(step)
            self._after_update()
        else:
            self._jump_to(step)

    def resend(self) -> None:
        """Send all of this rank's rows again, after a change that no hook can see."""
        self._loop.resend(self._parts)

    def flush(self, timeout: float | None = None) -> None:
        """Return once the server has acknowledged all of this rank's changes.

        It is no collective, but the server has the whole model only once every rank has called it.
        """
        self._flush(timeout)

    def close(self, timeout: float | None = None) -> None:
        """Flush, unless it never started; give up the tables; remove all hooks. No collective."""
        whole = not self._clock.open_step.is_interrupted(exiting=False)
        self._close(self._limit(timeout), whole=whole)

    def verify(self, *, repair: bool = False, timeout: float | None = None) -> Verification:
        """Compare this rank's rows with the server's. No collective: call it on each rank.

        A running stream is flushed first. With `repair`, the rows that differ are sent again.
        """
        if repair or (self.started and not self.closed):
            self._flush_until_loaded(timeout)
        found, final = Verification(), Verification()
        with self._connect() as client:  # the stream's own may be closed
            stretches: list[RowSource] = []
            for part, ids in compare(found, client, self._parts):
                if repair:
                    self._writer.mark(part, ids)
                    stretches.append(Stretch(part, int(ids.min()), int(ids.max())))
            if not repair or found.ok:
                return found
            unmatched = [part for part in self._parts if part.schema.name in found.unmatched]
            self._loop.resend(unmatched)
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
            self._flush(timeout, Save.SNAPSHOT)

        def create() -> None:
            if self._ranks.rank == 0:
                self._flush_until_loaded(timeout, Save.SNAPSHOT)
                self._client.create_snapshot(name)

        if self._steps.is_inside_step and self._steps.job:
            self._steps.owe_snapshot()  # this one lacks the trainer's state
        self._ranks.patiently(prepare)
        steps = self._ranks.gather(self.step)
        if len(set(steps)) > 1:
            raise ConflictError(
                f"the ranks are at steps {steps}, so snapshot {name!r} was not taken; "
                "call snapshot() at the same step on all of them"
            )
        self._ranks.patiently(create)
        self._steps.created(name)
        return self.step

    def async_snapshot(
        self, name: str | None = None, tags: Mapping[str, Any] | None = None
    ) -> "Future[SnapshotInfo]":
        """Save this step on the server while training goes on. It never waits for the network.

        Every rank must call it at the same step, but it is no collective. It copies this rank's
        unsent rows and the trainer's state: inside a step of `steps`, when that step ends. Any
        failure is in the future, logged and counted. Without a `name`, the snapshot is deleted once
        `keep_snapshots` newer ones are whole. `tags` are numbers, texts or flags to keep with it,
        such as the loss.
        """
        if name is not None:
            check_name(name, "snapshot")
        encode_tags(tags)  # which refuses what cannot be stored
        self._check_open()
        if self._steps.is_inside_step:
            return self._steps.schedule.put_off(partial(self._take, name, tags and dict(tags)))
        return self._take(name, tags)

    def stats(self) -> StreamStats:
        return self._stats()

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
            self._close_and_log()
