"""Reading and changing what a model is to each shard: see `Residence` in service.proto."""

from collections.abc import Sequence

from ps_client.client import Client
from ps_core.v1 import service_pb2 as rpc


def staying(client: Client, model: str | None = None) -> Client:
    """A client of the same fleet that does not follow a moved model. The caller closes it."""
    connection = client._connection.at_address(client.address, stays=True)
    connection.model = model or client.model
    return client._through(connection)


def for_model(client: Client, model: str) -> Client:
    """A client of another model on the same fleet, without a fallback. The caller closes it."""
    connection = client._connection.at_address(client.address)
    connection.model = model
    return client._through(connection)


def addresses(client: Client) -> str:
    """Those of all the fleet's shards, as it names them itself."""
    return ",".join(shard.address for shard in client._connection.fleet.shards)


def describe(client: Client, *, with_state: bool = False) -> list[rpc.DescribeResidenceResponse]:
    request = rpc.DescribeResidenceRequest(model=client.model, with_state=with_state)
    return client._connection.ask_all("DescribeResidence", request)


def change(client: Client, old: Sequence[rpc.Residence], new: Sequence[rpc.Residence]) -> None:
    """Shard by shard, so that two who race meet on the first, where one gets `ConflictError`."""
    connection = client._connection
    for shard, expected, wanted in zip(connection.fleet.shards, old, new, strict=True):
        if expected != wanted:
            request = rpc.SetResidenceRequest(
                model=client.model, expected=expected, residence=wanted
            )
            shard.call("SetResidence", request, connection.timeout)
