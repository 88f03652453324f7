import pytest

from tests.support.programs import program  # noqa: F401 - a fixture


@pytest.fixture
def to(shared_server, model_name):
    """The options that aim `attach`, `install` or `restore` at the model that `client` reads."""
    return {"address": shared_server.address, "model_name": model_name}
