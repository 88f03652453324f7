"""The models of a fleet: listing them, retiring one, and accepting what a shard has lost of one."""

from collections import defaultdict
from dataclasses import dataclass

from ps_client.connection import LONG_CALL_SECONDS, Connection, HasConnection
from ps_client.snapshots.history import History, history_of, merge_labels
from ps_client.snapshots.watermarks import compare_watermarks
from ps_core import wire
from ps_core.schema import Progress
from ps_core.v1 import service_pb2 as rpc


@dataclass(frozen=True)
class ModelInfo:
    """One model of a fleet, as `Client.models` lists it."""

    name: str
    progress: Progress
    tables: int
    snapshots: int
    labels: dict[str, str]
    """The snapshot that each label points at, `latest` aside."""
    active_at: float
    """When it was last written, snapshotted or promoted, in seconds since 1970."""
    row_bytes: int
    snapshot_bytes: int
    """The disk that its snapshots take beyond the files that they share with its live rows."""
    lost_shards: tuple[int, ...]
    """The shards that have lost history of it, and have yet to be refilled."""
    role: str = "home"
    """Or "mirror", or in a move "arriving", "leaving" or "moved"."""
    destination: str | None = None
    """The fleet for which it is leaving, or to which it has moved."""


def list_models(connection: Connection) -> list[ModelInfo]:
    """The models at the connection's given address, even if its own model has moved away."""
    with connection.at_address(connection.address, stays=True) as here:
        return _list_models(here)


def describe_model(client: HasConnection) -> ModelInfo:
    """The client's own model, which must exist, on the fleet where it was last found."""
    connection = client._connection
    return next(model for model in _list_models(connection) if model.name == connection.model)


def _list_models(connection: Connection) -> list[ModelInfo]:
    by_name: defaultdict[str, dict[int, rpc.ListModelsResponse.Model]] = defaultdict(dict)
    answers = connection.ask_all("ListModels", rpc.ListModelsRequest())
    for index, answer in enumerate(answers):
        for part in answer.models:
            by_name[part.name][index] = part
    return [_merge(name, by_name[name]) for name in sorted(by_name)]


def retire(client: HasConnection) -> None:
    """Remove the model with its snapshots and labels. If that is cut short, call it again."""
    connection = client._connection
    # Of a model that has moved, this removes what the old fleet has left, and never the model.
    with connection.at_address(connection.address, stays=True) as here:
        history_of(here)  # so that nothing is removed unless every shard is there
        here.ask_all("Retire", rpc.ModelRequest(model=here.model), LONG_CALL_SECONDS)


def accept_loss(client: HasConnection) -> dict[int, list[str]]:
    """Have the shards serve what rows they have. Returns the tables that each had lost."""
    connection = client._connection
    lost = checked_history(client).lost
    connection.ask_all("AcceptLoss", rpc.ModelRequest(model=connection.model))
    return lost


def checked_history(client: HasConnection) -> History:
    """The history, once every shard has been shown whatever the others recall of it."""
    history_of(client)  # which waits for shards that are away
    compare_watermarks(client._connection)
    return history_of(client)


def _merge(name: str, by_shard: dict[int, rpc.ListModelsResponse.Model]) -> ModelInfo:
    parts = list(by_shard.values())
    sound = [part for part in parts if not part.lost_tables]
    promotions = merge_labels([part.labels for part in parts])
    residence = max((part.residence for part in parts), key=lambda each: (each.moved, each.role))
    role = residence.Role.Name(residence.role).removeprefix("ROLE_").lower()
    return ModelInfo(
        name,
        Progress.of_shards(wire.decode_progress(part.progress) for part in sound or parts),
        max(part.tables for part in parts),
        len({snapshot for part in parts for snapshot in part.snapshots}),
        {label: each[-1].snapshot for label, each in promotions.items() if each[-1].snapshot},
        max(part.active_at for part in parts),
        sum(part.row_bytes for part in parts),
        sum(part.snapshot_bytes for part in parts),
        tuple(index for index, part in by_shard.items() if part.lost_tables),
        "moved" if residence.moved else role,
        residence.destination or None,
    )
