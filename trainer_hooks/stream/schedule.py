"""`SnapshotSchedule`: which snapshots are due, and whether those that were taken have worked."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ps_client import SnapshotInfo
from ps_core.errors import (
    FlushTimeoutError,
    InvalidInputError,
    NotReadyError,
    PSError,
    UnavailableError,
)

_OVERDUE_STEPS = 256
_FAILURES_IN_A_ROW = 3
_TRANSIENT = (NotReadyError, UnavailableError, FlushTimeoutError)

Take = Callable[[], "Future[SnapshotInfo]"]


class SnapshotSchedule:
    """It belongs to the training thread, and decides alike on all ranks."""

    def __init__(self, every: int | None) -> None:
        self._every = every
        self._last = 0  # the step of the last snapshot, or from which the run began
        self._taken_at: int | None = None
        self._requests: list[_Request] = []
        self._failures = 0
        self._latest: Future[SnapshotInfo] | None = None  # whether or not it was refused
        self.newest: Future[SnapshotInfo] | None = None
        """The last snapshot that was not refused at once."""
        self.failure: PSError | None = None
        """Set once snapshots keep failing for a reason that waiting does not mend."""

    def count_from(self, step: int) -> None:
        self._last, self._taken_at = step, None

    def is_due(self, step: int) -> bool:
        return self._every is not None and step // self._every > self._last // self._every

    def was_taken_at(self, step: int) -> bool:
        return self._taken_at == step

    def has_run_past(self, step: int) -> bool:
        return self._taken_at is not None and self._taken_at > step

    def is_overdue(self, step: int) -> bool:
        return self._every is not None and step > self._last + 2 * self._every + _OVERDUE_STEPS

    def note(self, step: int, future: "Future[SnapshotInfo]") -> None:
        """A snapshot has been taken at this step, by the schedule or on request."""
        self._last = self._taken_at = step
        self._latest = future
        if not (future.done() and future.exception()):
            self.newest = future
        future.add_done_callback(self._ended)

    @property
    def unfinished(self) -> "list[Future[SnapshotInfo]]":
        return [each for each in (self.newest, self._latest) if each and not each.done()]

    @property
    def has_skipped(self) -> bool:
        """Whether the last snapshot was skipped, as when a rank's previous one was in progress."""
        last = self._latest if self._every else None
        return bool(last and last.done() and isinstance(last.exception(), NotReadyError))

    def put_off(self, take: Take) -> "Future[SnapshotInfo]":
        """Have `take_requested` take this snapshot, at the end of the step."""
        self._requests.append(request := _Request(take))
        return request

    @property
    def has_requests(self) -> bool:
        return bool(self._requests)

    def take_requested(self) -> None:
        requests, self._requests = self._requests, []
        for request in requests:
            request.start()

    def decline_requested(self, why: PSError) -> None:
        requests, self._requests = self._requests, []
        for request in requests:
            request.set_exception(why)

    def _ended(self, future: "Future[SnapshotInfo]") -> None:
        if (error := future.exception()) is None:
            self._failures, self.failure = 0, None
        elif not isinstance(error, _TRANSIENT):
            self._failures += 1
            if self._failures >= _FAILURES_IN_A_ROW:
                self.failure = PSError(
                    f"this job can no longer save: {self._failures} snapshots in a row have "
                    f"failed, and {error}"
                )


class _Request(Future[SnapshotInfo]):
    """A snapshot that was asked for inside a step. Waiting for it there would never end."""

    def __init__(self, take: Take) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._take: Take | None = take
        self._asker = threading.get_ident()

    def start(self) -> None:
        take, self._take = self._take, None
        assert take
        take().add_done_callback(self._follow)

    def _follow(self, taken: "Future[SnapshotInfo]") -> None:
        if error := taken.exception():
            self.set_exception(error)
        else:
            self.set_result(taken.result())

    def result(self, timeout: float | None = None) -> SnapshotInfo:
        self._refuse_deadlock()
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> Any:
        self._refuse_deadlock()
        return super().exception(timeout)

    def _refuse_deadlock(self) -> None:
        if self._take and not self.done() and threading.get_ident() == self._asker:
            raise InvalidInputError(
                "this snapshot is taken when the step ends; call stream.end_step() before waiting "
                "for it"
            )
