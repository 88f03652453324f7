"""Gathers a subscription's events into groups, each of which a follower applies in one go."""

from dataclasses import dataclass, field

from ps_client import Subscription
from ps_client.events import (
    Changes,
    CopyFinished,
    CopyStarted,
    Position,
    Resynced,
    TableChanged,
    TableDropped,
)

TableEvent = Resynced | CopyStarted | CopyFinished | TableChanged | TableDropped

_GROUP_BYTES = 2 << 20
_GROUP_EVENTS = 4096


@dataclass
class EventGroup:
    """To be applied in the order of its fields."""

    changes: list[Changes] = field(default_factory=list)
    position: Position | None = None
    """The last one among the changes. Rows may be newer than a position, so it can come after."""
    boundary: TableEvent | None = None
    """The event that ended the group, as later changes depend on it."""

    @property
    def caught_up(self) -> bool:
        return self.position is not None and not self.position.loading


def next_group(subscription: Subscription, timeout: float) -> EventGroup:
    """Wait for one event, then take those that have already arrived. Empty if none came."""
    group = EventGroup()
    size = 0
    for count in range(_GROUP_EVENTS):
        event = subscription.poll(0 if count else timeout)
        if isinstance(event, Changes):
            group.changes.append(event)
            size += event.batch.nbytes
            if size >= _GROUP_BYTES:
                break
        elif isinstance(event, Position):
            group.position = event
        else:
            group.boundary = event
            break
    return group
