"""Runs docs/recipes.md as a reader would: saves its files, and types its commands."""

import contextlib
import os
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from ps_client import Client
from tests.support.servers import free_port, wait_until
from tests.support.state_dicts import assert_server_has, copy_of, stored_state

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "recipes.md").read_text()


def blocks(language, text):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


COMMANDS = {part.splitlines()[0]: blocks("sh", part) for part in PAGE.split("\n## ")[1:]}


@pytest.fixture(autouse=True)
def terminal(server, tmp_path, monkeypatch):
    (folder := tmp_path / "reader").mkdir()
    (folder / "examples").symlink_to(ROOT / "examples")
    for code in blocks("py", PAGE):
        (folder / code.split()[1]).write_text(code)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("PS_ADDRESS", server.address)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PET_MASTER_ADDR", "127.0.0.1")  # torchrun's options
    monkeypatch.setenv("PET_MASTER_PORT", str(free_port()))


@contextlib.contextmanager
def running(commands):
    """Leaving the block is a `kill -9`."""
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(["bash", "-ec", commands], **options) as shell:
        try:
            yield shell
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)


def run(commands):
    with running(commands) as shell:
        output = shell.communicate()[0]
    assert shell.returncode == 0, output
    return output


def test_from_a_plain_script_to_a_lost_disk(server):
    assert "item" in run(*COMMANDS["Stream an existing script"])
    weights = torch.load("plain.pt")
    with Client(model="plain") as client:
        assert_server_has(client, copy_of(weights))

    with Client() as client:
        with running(*COMMANDS["Survive preemption"]):
            wait_until(lambda: any(s.whole and s.progress.step for s in client.snapshots()), 200)
        assert int(run(*COMMANDS["Survive preemption"]).split()[-1]) >= 500
        assert_server_has(client, copy_of(weights))

        latest = client.labels()["latest"].snapshot
        assert f"serving {latest}, with loss 0.0" in run(*COMMANDS["Canary and promote"])
        rows = client.get("item", range(1000), snapshot=latest).rows
        nearest = [i for i in (-rows @ rows[17]).argsort().tolist() if i != 17][:5]
        with running(*COMMANDS["Keep a vector index fresh"]) as shell:
            assert any(line.endswith(f": {nearest}\n") for line in shell.stdout)

        back_up, recover = COMMANDS["Recover from a lost disk"]
        step = client.table("item", snapshot=latest).progress.step
        run(back_up)
        server.wipe()
        server.start()
        assert run(recover).endswith(f"starting at step {step}\n")
        assert_server_has(client, copy_of(weights))
        assert (client.get("item", range(1000), label="production").rows == rows).all()


@pytest.mark.parametrize("recipe", ["Lightning", "Accelerate"])
def test_a_framework_that_is_killed_ends_like_an_unbroken_run(recipe):
    (command,) = COMMANDS[recipe]
    with Client(model=recipe.lower()) as client, Client(model="unbroken") as unbroken:
        with running(command) as shell:
            wait_until(lambda: any(s.whole and s.progress.step for s in client.snapshots()), 200)
            for rank in psutil.Process(shell.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    rank.kill()  # torchrun gives each a session of its own
        assert client.progress().step < 200
        run(command)
        assert len({snapshot.lineage for snapshot in client.snapshots()}) == 1
        run(re.sub(r"PS_MODEL=\w+", "PS_MODEL=unbroken", command))
        assert client.progress().step == unbroken.progress().step == 200
        assert_server_has(client, stored_state(unbroken))


def test_fsdp2():
    run(*COMMANDS["FSDP2"])
    run("ps-inspect --model fsdp export fsdp.safetensors --label latest")
    model = runpy.run_path("model.py")["Model"]()
    model.load_state_dict(load_file("fsdp.safetensors"))
    assert model(torch.arange(1000)) < 0.2  # no constant does better than 0.25
