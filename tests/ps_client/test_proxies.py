"""Refusals that come from a proxy, and not from a shard."""

import pytest

from ps_client import Client, errors
from tests.support.gateway import Gateway
from tests.support.servers import wait_until
from tests.support.tables import Mirror, as_dict, random_rows

AS_ENVOY = {":status": 200, "content-type": "application/grpc"}
REFUSALS = {
    "404": {":status": 404},
    "403": {":status": 403},
    "401": {":status": 401},
    "no route": AS_ENVOY | {"grpc-status": 12},
    "denied by a rule": AS_ENVOY | {"grpc-status": 7},
}


@pytest.mark.parametrize("refusal", REFUSALS)
def test_a_writer_and_a_follower_outlast_a_proxys_refusals(shared_server, model_name, refusal):
    rows = random_rows(2)
    with Gateway(shared_server.port) as gateway, Client(gateway.address, model_name) as client:
        client.create_table("t", dim=4)
        with client.writer() as writer, client.subscribe() as subscription:
            writer.put("t", [0], rows[:1], step=1)
            writer.flush()
            mirror = Mirror().follow(subscription, 1)
            gateway.refuse(REFUSALS[refusal])
            writer.put("t", [1], rows[1:], step=2)
            wait_until(lambda: "any proxy" in str(subscription.last_error))
            wait_until(lambda: "any proxy" in str(writer.stats().last_error))
            gateway.admit()
            writer.flush()
            assert mirror.follow(subscription, 2).tables == {"t": as_dict([0, 1], rows)}


def test_a_lasting_refusal_names_the_proxy(shared_server):
    with Gateway(shared_server.port) as gateway, Client(gateway.address, timeout=1) as client:
        gateway.refuse(REFUSALS["404"])
        with pytest.raises(errors.UnavailableError, match="routes and rules of any proxy"):
            client.tables()
        assert gateway.refusals > 1
