"""Reading and changing what a model is to each shard: see `Residence` in service.proto."""

from collections.abc import Sequence

from ps_client.client import Client
from ps_core.v1 import service_pb2 as rpc


def staying(client: Client, model: str | None = None) -> Client:
    """A client of the same fleet that does not follow a moved model. The caller closes it."""
    return for_model(client, model or client.model, stays=True)


def for_model(client: Client, model: str, *, stays: bool = False) -> Client:
    """A client of another model on the same fleet, without a fallback. The caller closes it."""
    connection = client._connection.at_address(client.address, stays=stays)
    connection.model = model
    return client._through(connection)


def addresses(client: Client) -> str:
    """The addresses of all shards as the fleet itself gives them, with commas between."""
    return ",".join(shard.address for shard in client._connection.fleet.shards)


def describe(client: Client, *, with_state: bool = False) -> list[rpc.DescribeResidenceResponse]:
    request = rpc.DescribeResidenceRequest(model=client.model, with_state=with_state)
    return client._connection.ask_all("DescribeResidence", request)


def change(client: Client, old: Sequence[rpc.Residence], new: Sequence[rpc.Residence]) -> None:
    """Change one shard at a time, so that of two racing movers one fails on the first shard."""
    connection = client._connection
    for shard, expected, wanted in zip(connection.fleet.shards, old, new, strict=True):
        if expected != wanted:
            request = rpc.SetResidenceRequest(
                model=client.model, expected=expected, residence=wanted
            )
            shard.call("SetResidence", request, connection.timeout)
