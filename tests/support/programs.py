"""Runs whole programs to their real exit, each forked from one process that has imported torch.

ending = program.run("print(address)", address=server.address)   # .status, .output
"""

import importlib
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent

import pytest


@dataclass
class Ending:
    status: int
    """Minus the signal, if one ended it."""
    output: str


class Programs:
    def __init__(self, *modules):
        """`modules` are imported ahead too."""
        command = [sys.executable, "-m", __name__, *modules]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._parent = subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes)

    def run(self, *pieces, **variables):
        with tempfile.NamedTemporaryFile("r") as output:
            request = ["\n".join(map(dedent, pieces)), variables, output.name]
            print(json.dumps(request), file=self._parent.stdin, flush=True)
            return Ending(int(self._parent.stdout.readline()), output.read())

    def close(self):
        self._parent.communicate()


@pytest.fixture(scope="session")
def program():
    programs = Programs()
    yield programs
    programs.close()


def _serve():
    import torch._dynamo  # noqa: F401 - which the first optimizer would import

    import trainer_hooks.model.attachment  # noqa: F401

    for name in sys.argv[1:]:
        importlib.import_module(name)
    for line in sys.stdin:
        code, variables, output = json.loads(line)
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            continue
        file = os.open(output, os.O_WRONLY)
        os.dup2(file, 1)
        os.dup2(file, 2)
        exec(code, {"__name__": "__main__", **variables})
        return


if __name__ == "__main__":
    _serve()
