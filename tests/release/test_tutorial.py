"""Runs docs/tutorial.md from its server on. `.ci/check-install` covers installing."""

import runpy
from pathlib import Path

import pytest
import torch

from ps_client import Client
from tests.release.pages import commands_by_section, open_terminal, run, running, serving
from tests.support.servers import free_port, wait_until
from tests.support.state_dicts import assert_server_has, copy_of

COMMANDS = commands_by_section("tutorial.md")


def trained_without_streaming():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = runpy.run_path("model.py")["Model"]()
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3000):
            optimizer.zero_grad()
            model(torch.randint(1000, (64,))).backward()
            optimizer.step()
    return model


@pytest.mark.slow
def test_a_killed_job_is_resumed_promoted_and_served(tmp_path, monkeypatch):
    open_terminal(tmp_path / "reader", monkeypatch, "tutorial.md")
    monkeypatch.setenv("PS_SERVER_PORT", port := str(free_port()))
    monkeypatch.setenv("PS_ADDRESS", f"127.0.0.1:{port}")
    with serving(*COMMANDS["Start a server"]), Client() as client:
        with running(*COMMANDS["Train"]):
            wait_until(lambda: any(s.whole and s.progress.step for s in client.snapshots()), 200)
        assert int(run(*COMMANDS["Train"]).split()[-1]) >= 500
        twin = trained_without_streaming()
        assert_server_has(client, copy_of(twin.state_dict()))

        latest = client.labels()["latest"].snapshot
        assert latest in run(*COMMANDS["Inspect"])
        run(*COMMANDS["Promote"])
        assert latest in Path("changes.html").read_text()
        loss = twin(torch.arange(1000))
        assert run(*COMMANDS["Serve"]) == f"serving {latest}, with loss {loss:.3f}\n"
