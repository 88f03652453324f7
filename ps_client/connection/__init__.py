"""Reaching a fleet.

fleet       `Connection`: finding a model's shards, asking them all, and following a move
endpoint    `Endpoint`: calls to one server, with gRPC's errors turned into ours
channels    gRPC's channels: their options, and replacing one that has failed
location    `Location`: the address at which a client now looks for its model
waiting     retries, and running a coroutine on a thread that may block
"""

from ps_client.connection.endpoint import (
    LONG_CALL_SECONDS,
    Endpoint,
    older_release,
    resolve_address,
)
from ps_client.connection.fleet import Connection, FleetEndpoints, HasConnection
from ps_client.connection.waiting import retrying, wait_limit

__all__ = [
    "LONG_CALL_SECONDS",
    "Connection",
    "Endpoint",
    "FleetEndpoints",
    "HasConnection",
    "older_release",
    "resolve_address",
    "retrying",
    "wait_limit",
]
