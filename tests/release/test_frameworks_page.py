"""Runs the programs of docs/frameworks.md."""

import contextlib
import re
import runpy
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from ps_client import Client
from tests.release.pages import (
    commands_by_section,
    keep_torchrun_on_loopback,
    open_terminal,
    run,
    running,
)
from tests.support.servers import wait_until
from tests.support.state_dicts import assert_server_has, stored_state

pytestmark = pytest.mark.slow

COMMANDS = commands_by_section("frameworks.md")
HOLD = """
import itertools, threading

def held(self, *inputs, forward=Model.forward, passes=itertools.count()):
    if next(passes) == 150:
        threading.Event().wait()
    return forward(self, *inputs)

Model.forward = held
"""
"""Keeps a job from finishing before it is killed, however late its first snapshot is."""


@pytest.fixture(autouse=True)
def terminal(server, tmp_path, monkeypatch):
    open_terminal(tmp_path / "reader", monkeypatch, "tutorial.md", "frameworks.md")
    monkeypatch.setenv("PS_ADDRESS", server.address)
    keep_torchrun_on_loopback(monkeypatch)


@pytest.mark.parametrize(
    "framework", [pytest.param("Lightning", marks=pytest.mark.thorough), "Accelerate"]
)
def test_a_framework_that_is_killed_ends_like_an_unbroken_run(framework):
    (command,) = COMMANDS[framework]
    program = Path("model.py").read_text()
    Path("model.py").write_text(program + HOLD)
    with Client(model=framework.lower()) as client, Client(model="unbroken") as unbroken:
        with running(command) as shell:
            wait_until(lambda: any(s.whole and s.progress.step for s in client.snapshots()), 200)
            for rank in psutil.Process(shell.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    rank.kill()  # torchrun gives each a session of its own
        assert client.progress().step < 200
        Path("model.py").write_text(program)
        run(command)
        assert len({snapshot.lineage for snapshot in client.snapshots()}) == 1
        run(re.sub(r"PS_MODEL=\w+", "PS_MODEL=unbroken", command))
        assert client.progress().step == unbroken.progress().step == 200
        assert_server_has(client, stored_state(unbroken))


def test_an_fsdp2_job_exports_a_trained_model():
    run(*COMMANDS["FSDP2"])
    run("ps-inspect --model fsdp export fsdp.safetensors --label latest")
    model = runpy.run_path("model.py")["Model"]()
    model.load_state_dict(load_file("fsdp.safetensors"))
    assert model(torch.arange(1000)) < 0.2  # no constant does better than 0.25
