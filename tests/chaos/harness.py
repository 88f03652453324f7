"""Runs faults one after another, with a full check of the fleet and the follower after each."""

import contextlib
import functools
import math
import random
import time
from collections import Counter

from tests.chaos.checkers import Checkers
from tests.chaos.cluster import Cluster
from tests.chaos.faults import Faults
from tests.chaos.moving.checkers import MovingCheckers
from tests.chaos.moving.cluster import MovingCluster
from tests.chaos.moving.faults import MovingFaults
from tests.chaos.training.checkers import TrainingCheckers
from tests.chaos.training.cluster import TrainingCluster
from tests.chaos.training.faults import TrainingFaults

WORKLOADS = {"writers": (Cluster, Checkers, Faults)} | {
    kind: (functools.partial(TrainingCluster, kind), TrainingCheckers, TrainingFaults)
    for kind in ("fused", "ssd", "fsdp2")
}
WORKLOADS["moving"] = MovingCluster, MovingCheckers, MovingFaults
_NEED_A_DISK = ("fill_disk", "cut_power", "cut_power_without_sync")


def faults_of(workload):
    return [name for name in vars(WORKLOADS[workload][-1]) if not name.startswith("_")]


def run(folder, names, seed=0, impatient_with=None, workload="writers", until=math.inf):
    """Returns the faults survived and the checks passed. `folder` keeps the processes' logs.

    The seed fixes the faults' victims and delays, but not how the system schedules. No fault
    begins after the Unix time `until`.
    """
    survived = Counter()
    if time.time() > until:
        return survived, Counter()
    make_cluster, make_checkers, make_faults = WORKLOADS[workload]
    with contextlib.ExitStack() as cleanup:
        cluster = make_cluster(folder, cleanup)
        check = make_checkers(cluster, impatient_with)
        faults = make_faults(cluster, check, random.Random(seed))
        check.all_is_well()
        for number, name in enumerate(names, 1):
            if time.time() > until:
                break
            if name in _NEED_A_DISK and (why := [d.lacking for d in cluster.disks if d.lacking]):
                print(f"leaving out {name}, which needs ext4 on a loop device: {why[0]}")
                continue
            print(f"{time.strftime('%X')} {workload}, seed {seed}, {number}: {name}", flush=True)
            getattr(faults, name)()
            check.all_is_well()
            survived[name] += 1
    return survived, check.passed
