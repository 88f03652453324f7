import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize("command", PROJECT["scripts"])
def test_a_command_prints_the_version_of_the_project(command):
    module, function = PROJECT["scripts"][command].split(":")
    program = f"import {module}; {module}.{function}()"
    said = subprocess.check_output([sys.executable, "-c", program, "--version"], text=True)
    assert said == f"{command} {PROJECT['version']}\n"
