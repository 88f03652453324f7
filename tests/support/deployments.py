"""The files of deploy/, the tools that check them, and servers started as they say."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

from tests.support.servers import ServerProcess, free_port
from tests.support.skipping import skip_outside_ci

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm" / "ps-fleet"


def tool(name):
    """The program's path."""
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    found = shutil.which(name, path=search)
    if found is None:
        skip_outside_ci(f"needs {name} on the PATH")
    return found


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=240, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def documents(name):
    """The objects of a Kubernetes manifest, by kind."""
    text = (DEPLOY / "kubernetes" / name).read_text()
    return {document["kind"]: document for document in yaml.safe_load_all(text)}


def helm_values(values):
    return [f"--set-json={name}={json.dumps(value)}" for name, value in values.items()]


def rendered(**values):
    """The objects of the chart's release `ps` in the namespace `recsys`, by kind and name."""
    command = [tool("helm"), "template", "ps", CHART, "-n", "recsys", *helm_values(values)]
    objects = yaml.safe_load_all(subprocess.check_output(command))
    return {(each["kind"], each["metadata"]["name"]): each for each in objects if each}


def dockerfile():
    """The last stage's instructions, each with the list of its uses."""
    text = (DEPLOY / "Dockerfile").read_text().replace("\\\n", " ").rpartition("\nFROM ")[2]
    found = {}
    for word, rest in re.findall(r"^([A-Z]+) (.*)", text, re.MULTILINE):
        found.setdefault(word, []).append(rest)
    return found


def image_environment():
    pairs = (word.split("=", 1) for line in dockerfile()["ENV"] for word in line.split())
    return {name: value for name, value in pairs if name != "PATH"}


class Machine:
    """Stands for one container or host: loopback, free ports and a temporary root."""

    def __init__(self, root):
        self.root = root
        self._ports = {}

    def port(self, number):
        return self._ports.setdefault(int(number), free_port())

    def path(self, path):
        return self.root / str(path).lstrip("/")

    def place(self, path, source):
        self.path(path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, self.path(path))

    def rebound(self, name, value):
        """The value of an option or a variable, moved onto this machine."""
        name = name.lower()
        if name.endswith("host"):
            return "127.0.0.1"
        if name.endswith("port"):
            return str(self.port(value))
        if name.endswith("address"):
            return f"127.0.0.1:{self.port(value.rpartition(':')[2])}"
        return str(self.path(value)) if value.startswith("/") else value

    def environment(self, variables):
        return {name: self.rebound(name, value) for name, value in variables.items()}

    def server(self, arguments, variables):
        """Not yet started. It gets no option that the deployment does not give it."""
        flags = []
        for argument in arguments:
            name, equals, value = argument.partition("=")
            flags.append(f"{name}={self.rebound(name, value)}" if equals else name)
        variables = self.environment(variables)
        variables.pop("NUMBA_CACHE_DIR")  # compiling afresh for each server would take long
        self.root.mkdir(parents=True, exist_ok=True)
        return _DeployedServer(self.root / "server", flags, variables, self.port(50051))


class _DeployedServer(ServerProcess):
    def __init__(self, log_stem, flags, variables, port):
        super().__init__(log_stem, *flags, port=port)
        self.variables = variables

    @property
    def command(self):
        settings = [f"{name}={value}" for name, value in self.variables.items()]
        return ["env", *settings, Path(sys.executable).with_name("ps-server"), *self.flags]
