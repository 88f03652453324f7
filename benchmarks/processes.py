"""The processes that run beside a benchmark: its own functions, and `ps-inspect`."""

import contextlib
import json
import multiprocessing
import subprocess
import sys
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

from ps_client import Client
from tests.support.inspecting import COMMAND

# Not by getrusage, whose figure a process inherits from its parent.
_WITH_PEAK = """
import atexit
from ps_tools.cli import main
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
main()
"""


@contextlib.contextmanager
def spawned(function: Callable[..., None], *arguments: object) -> Iterator[tuple[Connection, int]]:
    """Runs `function(*arguments, pipe)` in a new process. Gives the pipe and the process id."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=function, args=(*arguments, theirs))
    process.start()
    theirs.close()
    try:
        yield ours, process.pid
    finally:
        process.kill()
        process.join()


def start_inspect(address: str, *arguments: object) -> "subprocess.Popen[bytes]":
    command = [COMMAND, "--json", "--address", address, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE)


def inspect(address: str, *arguments: object) -> Any:
    """Runs `ps-inspect`, and returns what it printed as JSON."""
    process = start_inspect(address, *arguments)
    output, _ = process.communicate()
    assert process.returncode == 0
    return json.loads(output)


def peak_of_inspect(client: Client, *arguments: object) -> float:
    """Runs `ps-inspect`, and returns its peak of resident memory in MiB."""
    options = ["--address", client.address, "--model", client.model, *map(str, arguments)]
    done = subprocess.run([sys.executable, "-c", _WITH_PEAK, *options], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return int(done.stdout.split()[-1]) / 1024
