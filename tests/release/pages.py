"""Follows a page of the manual as a reader would: saves its files, and types its commands."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from tests.support.servers import free_port

DOCS = Path(__file__).parents[2] / "docs"


def blocks(language, text):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def commands_by_section(page):
    sections = (DOCS / page).read_text().split("\n## ")[1:]
    return {section.splitlines()[0]: blocks("sh", section) for section in sections}


def open_terminal(folder, monkeypatch, *pages):
    """Go to a new folder that has each file which the pages name in a block's first line."""
    folder.mkdir()
    for page in pages:
        for code in blocks("py", (DOCS / page).read_text()):
            if name := re.match(r"# (\w+\.py)\n", code):
                (folder / name[1]).write_text(code)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


def keep_torchrun_on_loopback(monkeypatch):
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


@contextlib.contextmanager
def serving(command):
    """Run a `ps-server` command, as in a second terminal."""
    with running(command) as shell:
        assert shell.stdout.readline().startswith("listening on")
        yield


def run(commands):
    with running(commands) as shell:
        output = shell.communicate()[0]
    assert shell.returncode == 0, output
    return output
