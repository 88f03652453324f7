import pytest


@pytest.fixture
def to(shared_server, model_name):
    """The options that aim `attach`, `install` or `restore` at the model that `client` reads."""
    return {"address": shared_server.address, "model_name": model_name}
