"""A shard's stats as plain data, ready for `json.dumps`."""

from typing import Any

from ps_core import wire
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


def decode_stats(stats: rpc.Stats, address: str) -> ShardStats:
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
