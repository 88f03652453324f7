"""Gathers a subscription's events into rounds, each of which a follower applies in one go."""

from dataclasses import dataclass, field

from ps_client import Subscription
from ps_client.events import Changes, CopyFinished, CopyStarted, Position, Resynced, TableDropped

_ROUND_BYTES = 2 << 20
_ROUND_EVENTS = 4096


@dataclass
class Round:
    """To be applied in the order of its fields."""

    changes: list[Changes] = field(default_factory=list)
    position: Position | None = None
    """The last one among the changes. Rows may be newer than a position, so it can come after."""
    boundary: Resynced | CopyStarted | CopyFinished | TableDropped | None = None
    """The event that ended the round, as later changes depend on it."""


def next_round(subscription: Subscription, timeout: float) -> Round:
    """Wait for one event, then take those that have already arrived. Empty if none came."""
    taken = Round()
    size = 0
    for count in range(_ROUND_EVENTS):
        event = subscription.poll(0 if count else timeout)
        if isinstance(event, Changes):
            taken.changes.append(event)
            size += event.batch.nbytes
            if size >= _ROUND_BYTES:
                break
        elif isinstance(event, Position):
            taken.position = event
        else:
            taken.boundary = event
            break
    return taken
