"""`Sink`: where a follower puts what it gets. A model is one, and Valkey another."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ps_client import SnapshotInfo
from ps_client.events import Changes
from ps_client.sources.source import Source
from ps_core.errors import PSError
from ps_core.placement import Placement
from ps_core.quantize import Encoding
from serving_hooks.follower.event_groups import TableEvent


class StoppedError(Exception):
    """The follower was stopped while its sink was waiting."""


class ResetError(PSError):
    """The sink has lost what it held, and begins anew."""

    transient = True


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

    @abstractmethod
    def write(self, changes: Sequence[Changes]) -> None: ...

    @abstractmethod
    def handle(self, event: TableEvent, placement: Placement) -> None: ...

    @abstractmethod
    def arrive(
        self, snapshot: SnapshotInfo | None, cursor: str | None, wanted: Callable[[], bool]
    ) -> bool:
        """The subscription has caught up for the first time. It brings no more of a snapshot.

        An atomic sink asks `wanted` at the last moment. If the answer is no, it shows nothing and
        returns False, and its next `Request` goes on from here.
        """

    def turn_back(self, cursor: str | None) -> None:
        """A switch is called off, having come as far as `cursor`."""
        self.abandon()

    @abstractmethod
    def checkpoint(self, cursor: str | None) -> None:
        """Called several times a second, and at the end. When live, `cursor` covers all writes."""

    @abstractmethod
    def abandon(self) -> None:
        """Forget all that is not shown yet: after an error, and at the end of following."""


class LoadingSink(Sink):
    """A sink that can take its first copy from a backup."""

    needs_shards: bool
    """Its readers need the shards, so it cannot be ready on a backup alone."""

    @abstractmethod
    def load(self, source: Source, *, to_serve: bool) -> None:
        """Take a full copy from the source. The next `Request` has the source's cursor."""
