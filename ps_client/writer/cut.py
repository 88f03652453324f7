"""`Cut`: one rank's share in a snapshot, from the call until the last shard has answered."""

from dataclasses import dataclass, field

from ps_core.errors import PSError
from ps_core.v1 import service_pb2 as rpc


@dataclass(eq=False)
class Cut:
    """The writer's lock guards it."""

    step: int
    name: str | None
    tags: dict[str, str] = field(default_factory=dict)
    """The snapshot's tags, with their values in JSON."""
    repeats: int = 0
    """As in service.proto. It sets two snapshots of one step apart."""
    snapshots: dict[int, rpc.Snapshot] = field(default_factory=dict)
    """What each shard has taken, by the shard's index."""
    error: PSError | None = None

    def fail(self, error: PSError) -> None:
        self.error = self.error or error

    def marker(self) -> rpc.Cut:
        failure = str(self.error or "")[:1000]
        return rpc.Cut(
            name=self.name, step=self.step, failure=failure, repeats=self.repeats, tags=self.tags
        )
