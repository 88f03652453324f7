"""`Sink`: where a follower puts what it gets. A model is one, and Valkey another."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from ps_client import SnapshotInfo
from ps_client.events import Changes
from ps_client.sources.source import Source
from ps_core.placement import Placement
from ps_core.quantize import Encoding
from serving_hooks.follower.event_groups import TableEvent


class StoppedError(Exception):
    """The follower was stopped while its sink was waiting."""


@dataclass(frozen=True)
class Request:
    """What a sink wants of a subscription. The fields are those of `Client.subscribe`."""

    tables: Sequence[str] | None
    encoding: Encoding
    cursor: str | None = None
    copy: bool = False
    changes_only: Sequence[str] = ()


class Sink(ABC):
    """Only the follower's thread calls it. After a transient error, it is asked to `begin` anew."""

    atomic = False
    """A snapshot shows only at `arrive`, so a switch can be called off at no cost."""
    needs_every_table = False
    """It is not ready until it has a copy of each table that it asked for."""

    @abstractmethod
    def begin(self, snapshot: SnapshotInfo | None) -> Request | None:
        """Before each subscription, live or to a snapshot. None means to ask again shortly.

        A `ConflictError` refuses that snapshot.
        """

    def load(self, source: Source) -> None:
        """After `begin`, take a full copy from the source. The next `Request` has its cursor."""
        raise NotImplementedError("only a follower that has backups calls this")

    @abstractmethod
    def write(self, changes: Sequence[Changes]) -> None: ...

    @abstractmethod
    def handle(self, event: TableEvent, placement: Placement) -> None: ...

    @abstractmethod
    def arrive(self, snapshot: SnapshotInfo | None, cursor: str | None) -> None:
        """The subscription has caught up for the first time. It brings no more of a snapshot."""

    @abstractmethod
    def checkpoint(self, cursor: str | None) -> None:
        """Comes several times a second, and last. When live, all up to `cursor` is written."""

    @abstractmethod
    def abandon(self) -> None:
        """After an error, a switch that is called off, and the end of following."""
