import pytest

from ps_client import Client
from tests.support.servers import make_fleet, start_all


@pytest.fixture(scope="session")
def second_fleet(tmp_path_factory):
    """Like `shared_fleet`, with two shards."""
    shards = make_fleet(tmp_path_factory.mktemp("second"), [1, 1], "--cache-size", "16MiB")
    yield start_all(shards)
    for shard in shards:
        shard.kill()


@pytest.fixture
def here(second_fleet, model_name):
    with Client(second_fleet[0].address, model_name) as client:
        yield client


@pytest.fixture
def there(shared_fleet, model_name):
    with Client(shared_fleet[1].address, model_name) as client:
        yield client
