"""`Preemption`: the ranks agree at the end of each step on whether a signal has come, and save."""

import logging
import time
from collections.abc import Callable
from enum import IntEnum

from ps_client import exits
from ps_core.errors import PSError
from trainer_hooks.base.ranks import Ranks, Vote

_log = logging.getLogger(__name__)


class _Verdict(IntEnum):
    GO_ON = 0
    SAVE = 1
    """The program handles the signal itself, and may be about to stop."""
    SAVE_AND_EXIT = 2


class Preemption:
    """A signal reaches the ranks at different steps, or reaches only one of them."""

    def __init__(self, ranks: Ranks, timeout: float, save: Callable[[], None]) -> None:
        """A step has `timeout` seconds to finish. `save` takes a snapshot and waits for it."""
        self._ranks, self._timeout, self._save = ranks, timeout, save
        self._looked_at = time.monotonic()
        self._vote: Vote | None = None
        self._verdict = _Verdict.GO_ON  # which waits for a step that can be saved
        self._resume_sigterm: Callable[[], None] | None = None

    @property
    def wants_snapshot(self) -> bool:
        return self._verdict is not _Verdict.GO_ON

    def postpone_sigterm(self) -> None:
        """From now on, SIGTERM lets the step finish."""
        if not self._resume_sigterm:
            self._resume_sigterm = exits.postpone_sigterm(self._timeout)

    def stop_postponing(self) -> None:
        undo, self._resume_sigterm = self._resume_sigterm, None
        if undo:
            undo()

    def poll(self) -> None:
        """A collective. On GPUs its verdict comes a step later, so as not to wait for them."""
        since, self._looked_at = self._looked_at, time.monotonic()
        mine = _Verdict.SAVE if exits.signalled_since(since) else _Verdict.GO_ON
        self.finish_vote()
        self._vote = self._ranks.vote(_Verdict.SAVE_AND_EXIT if exits.sigterm_has_come() else mine)
        if not self._ranks.waits_on_gpu:
            self.finish_vote()

    def finish_vote(self) -> None:
        """Wait for the vote that is under way, if any."""
        vote, self._vote = self._vote, None
        if vote:
            self._verdict = max(self._verdict, _Verdict(vote()))

    def act(self, step: int) -> None:
        """If a signal has come, save this step. After SIGTERM, this ends the process."""
        verdict, self._verdict = self._verdict, _Verdict.GO_ON
        if verdict is _Verdict.GO_ON:
            return
        undo = exits.postpone_sigterm(float("inf"))  # each wait in saving has a limit of its own
        try:
            self._save()
        except (PSError, TimeoutError) as error:
            _log.error("a signal has come, and step %d was not saved: %s", step, error)
        finally:
            if verdict is _Verdict.SAVE_AND_EXIT:
                exits.end_by_sigterm()
            self._looked_at = time.monotonic()  # the snapshot answers every signal so far
            undo()
