"""`TrainerControls`: what trainer_hooks needs of a `Writer` beyond its documented methods."""

from collections.abc import Callable
from concurrent.futures import Future

from ps_client.snapshots.operations import SnapshotInfo
from ps_client.writer.writer import Writer
from ps_core.errors import PSError


class TrainerControls:
    """This has no state of its own, and is not part of the public API."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._state = writer._shared

    def before_claims(self, look: Callable[[], None]) -> None:
        """Run `look` in the background when the fleet has answered, before any table is claimed."""
        self._state.before_claims = look

    def settle_only_if(self, at_rest: Callable[[int], bool]) -> None:
        """Report a flushed step as settled only while `at_rest(step)` is true.

        A model's rows may change before its step does, as batch statistics do in a forward pass.
        """
        self._state.at_rest = at_rest

    def decline_cut(self, step: int, name: str | None, why: PSError) -> "Future[SnapshotInfo]":
        """Fail the snapshot of `step` at once, on this rank and on the ranks that wait for it."""
        with self._state.lock:
            cutter = self._writer._start_cutter()
        return cutter.take(step, name, None, why)
