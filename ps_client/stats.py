"""A shard's stats as plain data, ready for `json.dumps`."""

from typing import Any

from ps_client.connection import Connection, HasConnection
from ps_core import wire
from ps_core.errors import UnavailableError
from ps_core.v1 import service_pb2 as rpc

ShardStats = dict[str, Any]
"""`shard`, `address`, `models`, `counters`, `gauges`, and lists of `tables`, `writers` and
`followers`. The message `Stats` in service.proto describes them."""


def _fields(message: Any, *left_out: str) -> dict[str, Any]:
    return {
        field.name: getattr(message, field.name)
        if not field.has_presence or message.HasField(field.name)
        else None
        for field in message.DESCRIPTOR.fields
        if field.name not in left_out
    }


def ask_for_stats(connection: Connection) -> list[ShardStats]:
    answers = connection.ask_all("GetStats", rpc.GetStatsRequest(model=connection.model))
    return list(map(_decode, answers, (shard.address for shard in connection.fleet.shards)))


def sample_stats(client: HasConnection) -> list[ShardStats]:
    """Ask each shard once. A shard that is away gets empty stats, with an `error`."""
    connection = client._connection

    def ask(index: int) -> ShardStats:
        shard, request = connection.fleet.shards[index], rpc.GetStatsRequest(model=connection.model)
        try:
            return _decode(shard.attempt("GetStats", request, connection.timeout), shard.address)
        except UnavailableError as error:
            return {**_decode(rpc.Stats(shard=index), shard.address), "error": str(error)}

    return connection.fleet.each(ask, range(len(connection.fleet.shards)))


def _decode(stats: rpc.Stats, address: str) -> ShardStats:
    return {
        "shard": stats.shard,
        "address": address,
        "models": list(stats.models),
        "counters": dict(sorted(stats.counters.items())),
        "gauges": dict(sorted(stats.gauges.items())),
        "tables": [
            {
                "name": entry.table.schema.name,
                "loading": entry.table.loading,
                "leftover": entry.table.leftover,
                **_fields(entry.table.progress),
                **_fields(entry, "model", "table"),
            }
            for entry in stats.tables
        ],
        "writers": [_fields(writer, "model") for writer in stats.writers],
        "followers": [
            {**_fields(follower, "model"), "encoding": wire.decode_encoding(follower.encoding)}
            for follower in stats.followers
        ],
    }
