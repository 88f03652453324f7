"""`python -m tests.chaos.moving.actors`: the parent of movers, backup watchers and the reader."""

import hashlib
import os
import signal
import sys
import threading
import time
from collections import Counter

import numpy as np

import ps_client.backup.files
import ps_client.backup.watcher  # noqa: F401 - like the line above, so that no child has to load it
from ps_client import Client, errors
from ps_client.connection import Endpoint
from ps_core.v1 import service_pb2 as rpc
from ps_tools.cli import main
from tests.chaos import sabotage
from tests.support.processes import fork_on_request, in_background

TABLES = {"sparse.embedding_bags.user": 1000, "sparse.embedding_bags.item": 200}
_LEAVING, _ARRIVING = rpc.Residence.ROLE_LEAVING, rpc.Residence.ROLE_ARRIVING
STAGES = {
    "rows": ("CopyRows", lambda _: True),
    "a snapshot": ("EndCopy", lambda r: r.HasField("snapshot")),
    "labels": ("CopyHistory", lambda _: True),
    "writes stopped": ("SetResidence", lambda r: r.residence.role == _LEAVING),
    "the last rows": ("EndCopy", lambda r: r.serve),
    "arrived": ("SetResidence", lambda r: r.residence.role == _ARRIVING and r.residence.move),
    "recorded": ("SetResidence", lambda r: r.residence.role == _LEAVING and r.residence.moved),
    "opened": ("SetResidence", lambda r: not r.residence.role),
}
"""The calls of a move, in order. The mover can be killed once one shard has answered one."""


def inspect(stage, *arguments):
    """`ps-inspect`, which gets SIGKILL at that stage of a move, if one is given."""
    if stage:
        (fatal, is_it), call = STAGES[stage], Endpoint.call

        def call_and_die(endpoint, method, request, *rest):
            answer = call(endpoint, method, request, *rest)
            if method == fatal and is_it(request):
                os.kill(os.getpid(), signal.SIGKILL)
            return answer

        Endpoint.call = call_and_die
    sys.argv[1:] = arguments
    main()


def digest(rows):
    return hashlib.sha256(b"".join(rows)).hexdigest()[:16]


class Reader:
    """Reads two whole tables by label in each call, again and again."""

    def __init__(self, address, label):
        self._client, self._label = Client(address, timeout=60), label
        self._seen, self._failures, self._lock = Counter(), [], threading.Lock()
        in_background(self._read)

    def _read(self):
        ids = {table: np.arange(count) for table, count in TABLES.items()}
        while not time.sleep(0.05):
            try:
                found = self._client.get_many(ids, label=self._label).values()
                seen = next(iter(found)).snapshot, digest(each.rows.tobytes() for each in found)
                with self._lock:
                    self._seen[seen] += 1
            except errors.PSError as error:
                with self._lock:
                    self._failures.append(f"{type(error).__name__}: {error}")

    def take(self):
        """What it has read, and how it has failed, since it was last asked."""
        with self._lock:
            taken, self._seen, self._failures = (self._seen, self._failures), Counter(), []
        return taken


if __name__ == "__main__":
    fork_on_request(sabotage.break_code, inspect=inspect, reader=Reader)
