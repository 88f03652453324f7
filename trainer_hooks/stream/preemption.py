"""`Preemption`: the ranks agree, at the end of each step, on whether a signal has come."""

import time
from enum import IntEnum

from ps_client import exits
from trainer_hooks.base.ranks import Ranks, Vote


class Verdict(IntEnum):
    GO_ON = 0
    SAVE = 1
    """The program handles the signal itself, and may be about to stop."""
    SAVE_AND_EXIT = 2


class Preemption:
    """A signal reaches the ranks at different steps, or reaches only one of them."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._looked_at = time.monotonic()
        self._vote: Vote | None = None

    def poll(self) -> Verdict:
        """A collective. On GPUs it gives the last step's verdict, so as not to wait for them."""
        since, self._looked_at = self._looked_at, time.monotonic()
        mine = Verdict.SAVE if exits.signalled_since(since) else Verdict.GO_ON
        earlier = self.finish()
        self._vote = self._ranks.vote(Verdict.SAVE_AND_EXIT if exits.sigterm_has_come() else mine)
        return earlier if self._ranks.waits_on_gpu else self.finish()

    def saved(self) -> None:
        """A snapshot has just been taken, which answers every signal so far."""
        self._looked_at = time.monotonic()

    def finish(self) -> Verdict:
        """Wait for the vote that is under way, if any."""
        vote, self._vote = self._vote, None
        return Verdict(vote()) if vote else Verdict.GO_ON
