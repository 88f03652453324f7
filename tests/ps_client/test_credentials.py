"""Where a client will send its token."""

import pytest

from ps_client import Client, errors
from ps_client.credentials import is_loopback


@pytest.fixture
def seemingly_remote(shared_server, monkeypatch):
    """The test's own server, in a spelling of gRPC's that our client does not take for loopback."""
    monkeypatch.setenv("PS_TOKEN", "t" * 16)
    return f"ipv4:{shared_server.address}"


def test_a_token_is_not_sent_in_the_clear_beyond_loopback(seemingly_remote):
    with Client(seemingly_remote) as client:
        with pytest.raises(errors.InvalidInputError, match=r"without TLS.*PS_INSECURE=1"):
            client.tables()


@pytest.mark.parametrize("change", [("PS_INSECURE", "1"), ("PS_TOKEN", "")])
def test_tls_is_not_needed_if_waived_or_without_a_token(
    seemingly_remote, model_name, monkeypatch, change
):
    monkeypatch.setenv(*change)
    with Client(seemingly_remote, model_name) as client:
        assert client.tables() == []


def test_the_addresses_that_a_fleet_names_are_judged_too(start_server, seemingly_remote):
    server = start_server("--fleet", seemingly_remote)
    with Client(server.address) as client:
        with pytest.raises(errors.InvalidInputError, match=f"not sent to {seemingly_remote}"):
            client.tables()


def test_loopback_is_known_by_its_spelling():
    near = ["127.0.0.1:1", "127.8.9.1:1", "[::1]:1", "localhost:1", "LocalHost:1"]
    far = ["192.0.2.1:1", "0.0.0.0:1", "[::]:1", "localhost.example:1", "127.0.0.1.example:1"]
    assert [address for address in near + far if is_loopback(address)] == near
