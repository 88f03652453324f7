"""Showing the shards each other's watermarks, by which each can tell that it has lost history."""

from ps_client.connection import Connection, Endpoint
from ps_core.errors import AccessDeniedError, UnavailableError
from ps_core.v1 import service_pb2 as rpc

_PATIENCE_SECONDS = 3.0


def compare_watermarks(connection: Connection) -> None:
    """Tell each shard that can be reached how far the others have come, and what they recall of it.

    Call it after a change, so that its loss will show, and before a decision that a lost shard
    would spoil. A token that may only read leaves this to the shards, which ask each other too.
    """
    fleet, timeout = connection.fleet, min(connection.timeout, _PATIENCE_SECONDS)
    if len(fleet.shards) == 1:
        return

    def ask(shard: Endpoint) -> list[rpc.ModelWatermarks] | None:
        try:
            request = rpc.ListWatermarksRequest(model=connection.model)
            return list(shard.attempt("ListWatermarks", request, timeout).models)
        except UnavailableError:
            return None

    def show(shard: Endpoint) -> None:
        try:
            shard.attempt("Witness", rpc.WitnessRequest(reports=reports), timeout)
        except (UnavailableError, AccessDeniedError):
            return

    answers = fleet.each(ask, fleet.shards)
    if reports := [report for answer in answers for report in answer or ()]:
        pairs = zip(fleet.shards, answers, strict=True)
        fleet.each(show, [shard for shard, answer in pairs if answer is not None])
