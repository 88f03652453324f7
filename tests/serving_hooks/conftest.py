import pytest


@pytest.fixture
def to(client):
    """The options that aim `follow` or `attach` at the model that `client` reads."""
    return {"address": client.address, "model_name": client.model}


@pytest.fixture
def writer(client):
    with client.writer() as writer:
        yield writer
