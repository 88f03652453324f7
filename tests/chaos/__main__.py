"""`python -m tests.chaos`: many seeded faults against real processes."""

import argparse
import functools
import itertools
import logging
import math
import multiprocessing
import random
import shutil
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.chaos import harness
from tests.chaos.sabotage import BUGS

_FAULTS_PER_CLUSTER = 100
_TURNS = {"writers": 4}
"""Turns for each fault in later rounds. The writers' faults are cheap, and depend on timing."""


def schedule(kinds, count, seed):
    """Gives (workload, faults) for each cluster. Every kind comes once before any comes again."""
    rng = random.Random(seed)
    chosen = rng.sample(kinds, len(kinds))
    later = [kind for kind in kinds for _ in range(_TURNS.get(kind[0], 1))]
    while len(chosen) < count:
        chosen += rng.sample(later, len(later))
    for workload in reversed(harness.WORKLOADS):  # the slowest first
        names = (name for its, name in chosen[:count] if its == workload)
        while some := list(itertools.islice(names, _FAULTS_PER_CLUSTER)):
            yield workload, some


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, help="default: one of each kind")
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop after this long")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=3, help="clusters that run at once")
    parser.add_argument("--workloads", nargs="+", choices=harness.WORKLOADS)
    parser.add_argument("--only", nargs="+", metavar="FAULT", help="take turns among these")
    arguments = parser.parse_args()

    workloads = arguments.workloads or harness.WORKLOADS
    kinds = [(workload, name) for workload in workloads for name in harness.faults_of(workload)]
    known = sorted({name for _, name in kinds})
    if unknown := set(arguments.only or ()).difference(known):
        parser.error(f"there is no fault {min(unknown)!r}; there are {', '.join(known)}")
    kinds = [kind for kind in kinds if kind[1] in (arguments.only or known)]
    clusters = schedule(kinds, arguments.faults or len(kinds), arguments.seed)

    root = Path(tempfile.mkdtemp(prefix="ps-chaos-"))
    print(f"the logs and the disks stay in {root} if a promise breaks", flush=True)
    survived, passed = Counter(), Counter()
    log_to_a_file = functools.partial(logging.basicConfig, filename=root / "harness.stderr")
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(arguments.jobs, spawn, log_to_a_file) as pool:
        runs, until = [], time.time() + arguments.seconds
        for seed, (workload, names) in enumerate(clusters, arguments.seed):
            (folder := root / f"{workload}-{seed}").mkdir()
            runs.append(pool.submit(harness.run, folder, names, seed, None, workload, until))
        try:
            for faults, checks in (run.result() for run in runs):
                survived += faults
                passed += checks
        finally:
            pool.shutdown(cancel_futures=True)
    shutil.rmtree(root)
    print(f"survived {survived.total()} faults: {dict(sorted(survived.items()))}")
    print(f"passed {passed.total()} checks: {dict(sorted(passed.items()))}")
    if unchecked := [promise for promise in BUGS if not passed[promise]]:
        print(f"these promises were never checked: {', '.join(unchecked)}")
        is_partial = arguments.workloads or arguments.only or arguments.seconds < math.inf
        if not is_partial and (arguments.faults or len(kinds)) >= len(kinds):
            raise SystemExit("a run of every kind of fault must check every promise")


if __name__ == "__main__":
    main()
