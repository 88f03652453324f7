import pytest

from ps_client import Client


@pytest.fixture
def fleet_client(shared_fleet, model_name):
    """The model of `client`, on a fleet of three other shards."""
    with Client(shared_fleet[0].address, model_name) as client:
        yield client
