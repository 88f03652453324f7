"""`python -m tests.chaos`: many seeded faults against real processes."""

import argparse
import functools
import shutil
import tempfile
from pathlib import Path

from tests.chaos import harness
from tests.chaos.faults import NAMES

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--faults", type=int, default=500)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--only", nargs="+", choices=NAMES, help="take turns among these faults")
arguments = parser.parse_args()

names = harness.schedule(arguments.seed, arguments.faults)
if arguments.only:
    names = (arguments.only * arguments.faults)[: arguments.faults]
folder = Path(tempfile.mkdtemp(prefix="ps-chaos-"))
print(f"the history and the logs stay in {folder} if a promise breaks")
announce = functools.partial(print, flush=True)
survived, passed = harness.run(folder, names, arguments.seed, announce=announce)
shutil.rmtree(folder)
print(f"survived {survived.total()} faults: {dict(sorted(survived.items()))}")
print(f"checks passed: {dict(sorted(passed.items()))}")
