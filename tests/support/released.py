"""The code of each release, taken from the git history."""

import subprocess
import sys
from pathlib import Path

from tests.support.servers import importing_from
from tests.support.skipping import skip_outside_ci

COMMITS = {"0.1.0": "02a6d77", "0.2.0": "daf6b33"}
TODAY = Path(__file__).parents[2]


def check_out(folder, release="0.2.0"):
    commit = COMMITS[release]
    archive = subprocess.run(["git", "-C", TODAY, "archive", commit], capture_output=True)
    if archive.returncode:
        skip_outside_ci(
            f"needs commit {commit} in the git history: {archive.stderr.decode().strip()}"
        )
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    # The project is also installed, and a test of today's code against itself would prove nothing.
    found = run_python(folder, "-c", "import ps_server; print(ps_server.__file__)", cwd=TODAY)
    assert Path(found.strip()).is_relative_to(folder)
    return folder


def run_python(source, *arguments, cwd, **variables):
    """Run Python with the project's packages from this checkout. Returns what it printed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=importing_from(source) | variables,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout[-1000:] + done.stderr[-3000:]
    return done.stdout
