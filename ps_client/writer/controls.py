"""`TrainerControls`: what trainer_hooks needs of a `Writer` beyond its documented methods."""

from collections.abc import Callable
from concurrent.futures import Future

from ps_client.snapshots.history import SnapshotInfo
from ps_client.writer.cut import Cut
from ps_client.writer.writer import Writer
from ps_core.backoff import backoff
from ps_core.errors import PSError, UnavailableError
from ps_core.v1 import service_pb2 as rpc

_CUT_SECONDS = 900.0


class TrainerControls:
    """This has no state of its own, and is not part of the public API."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._state = writer._shared

    def before_claims(self, look: Callable[[], None]) -> None:
        """Run `look` in the background when the fleet has answered, before any table is claimed.

        The claims wait, and `look` is run again, for as long as it raises `UnavailableError`.
        """
        state, pauses = self._state, backoff()

        def look_patiently() -> None:
            while not state.stopped:
                try:
                    look()
                    return
                except UnavailableError as error:
                    state.report(error)
                with state.lock:
                    state.lock.wait_for(lambda: state.stopped, next(pauses))

        state.before_claims = look_patiently

    def set_origin(self, origin: rpc.Origin, keep: int | None) -> None:
        """Say where the run's rows have come from. The shards hear of it with the next claim.

        A cut that is under way ends first, since its rows are of the history that is being left.
        """
        if cutter := self._writer._cutter:
            cutter.join(_CUT_SECONDS)
        with self._state.lock:
            origin.number = self._state.origin.number + 1 if self._state.origin else 1
            self._state.origin, self._state.first_keep = origin, keep
            self._state.last_snapshot = None

    def settle_only_if(self, at_rest: Callable[[int], bool]) -> None:
        """Report a flushed step as settled only while `at_rest(step)` is true.

        A model's rows may change before its step does, as batch statistics do in a forward pass.
        """
        self._state.at_rest = at_rest

    def decline_cut(self, step: int, name: str | None, why: PSError) -> "Future[SnapshotInfo]":
        """Fail the snapshot of `step` at once, on this rank and on the ranks that wait for it."""
        with self._state.lock:
            cutter = self._writer._start_cutter()
        return cutter.take(Cut(step, name), None, why)
