"""Follows docs/recipes.md of the last release, word for word, with today's packages."""

import pytest
import torch

from ps_client import Client
from tests.release.pages import commands_by_section, keep_torchrun_on_loopback, open_terminal, run
from tests.support.state_dicts import assert_server_has

pytestmark = [pytest.mark.slow, pytest.mark.thorough]


@pytest.fixture
def commands(released, server, tmp_path, monkeypatch):
    page = released / "docs" / "recipes.md"
    open_terminal(tmp_path / "reader", monkeypatch, page)
    monkeypatch.setenv("PS_ADDRESS", server.address)
    keep_torchrun_on_loopback(monkeypatch)
    return commands_by_section(page)


def test_a_model_is_trained_promoted_and_recovered(commands, server):
    run(*commands["Stream an existing script"])
    run(*commands["Survive preemption"])
    assert "serving step-3000" in run(*commands["Canary and promote"])
    back_up, recover = commands["Recover from a lost disk"]
    run(back_up)
    server.wipe()
    server.start()
    assert "starting at step 3000" in run(recover)
    with Client() as client:
        assert_server_has(client, torch.load("plain.pt"))


@pytest.mark.parametrize(("section", "model"), [("Lightning", "lightning"), ("FSDP2", "fsdp")])
def test_a_framework_streams_to_its_last_step(commands, section, model):
    run(*commands[section])
    with Client(model=model) as client:
        assert (client.progress().step, client.progress().settled) == (100, True)
