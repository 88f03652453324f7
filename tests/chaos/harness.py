"""Runs faults one after another, with a full check of the fleet and the follower after each."""

import contextlib
import json
import random
import time
from collections import Counter

from tests.chaos.checkers import Checkers
from tests.chaos.cluster import Cluster
from tests.chaos.faults import NAMES, Faults


def schedule(seed, count):
    """Every kind of fault comes once before any comes again."""
    rng, names = random.Random(seed), []
    while len(names) < count:
        names += rng.sample(NAMES, len(NAMES))
    return names[:count]


def run(folder, names, seed=0, impatient_with=None):
    """Returns the faults survived and the checks passed. `folder` keeps the history and the logs.

    The seed fixes the faults, their victims and their delays, but not how the system schedules.
    """
    survived = Counter()
    with contextlib.ExitStack() as cleanup:
        history = cleanup.enter_context((folder / "history.jsonl").open("w", buffering=1))
        cluster = Cluster(folder, cleanup)
        check = Checkers(cluster, impatient_with)
        faults = Faults(cluster, check, random.Random(seed))
        check.flush()
        for number, name in enumerate(names, 1):
            if name == "fill_disk" and not cluster.has_small_disks:
                print("leaving out fill_disk, which needs the right to mount a tmpfs")
                continue
            print(f"seed {seed}, fault {number}: {name}", flush=True)
            entry = {"time": time.time(), "fault": name, "run": cluster.run, "step": cluster.limit}
            print(json.dumps(entry | {"trainers": cluster.statuses()}), file=history)
            getattr(faults, name)()
            cluster.train(5)
            check.exact()
            check.followable(cluster.expected(), f"run-{cluster.run}")
            survived[name] += 1
    return survived, check.passed
