"""`python -m tests.chaos`: many seeded faults against real processes."""

import argparse
import multiprocessing
import shutil
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.chaos import harness
from tests.chaos.faults import NAMES


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2, help="clusters that share the faults")
    parser.add_argument("--only", nargs="+", choices=NAMES, help="take turns among these faults")
    arguments = parser.parse_args()

    names, jobs = harness.schedule(arguments.seed, arguments.faults), arguments.jobs
    if arguments.only:
        names = (arguments.only * arguments.faults)[: arguments.faults]
    root = Path(tempfile.mkdtemp(prefix="ps-chaos-"))
    print(f"the histories and the logs stay in {root} if a promise breaks", flush=True)
    survived, passed = Counter(), Counter()
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        runs = []
        for job in range(jobs):
            (folder := root / str(job)).mkdir()
            runs.append(pool.submit(harness.run, folder, names[job::jobs], arguments.seed + job))
        for faults, checks in (run.result() for run in runs):
            survived += faults
            passed += checks
    shutil.rmtree(root)
    print(f"survived {survived.total()} faults: {dict(sorted(survived.items()))}")
    print(f"checks passed: {dict(sorted(passed.items()))}")


if __name__ == "__main__":
    main()
