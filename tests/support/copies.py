"""Comparing a model on one fleet with its copy on another."""

import subprocess

import numpy as np

from ps_client import StateField, TableSchema
from ps_client.sources.fleet import FleetSource
from tests.support.backups import rows_of
from tests.support.inspecting import COMMAND

SLICED = TableSchema("sliced", 4, state=(StateField("sum", per_row=True),))


def rows_at(client, snapshot=None):
    return rows_of(FleetSource.of(client, snapshot))


def registry(client):
    """All that is recorded about the model's snapshots and labels."""
    snapshots = [(s, s.parent, s.lineage, s.abandoned, s.tags) for s in client.snapshots()]
    return snapshots, client.labels()


def write_slices(client, ids, value):
    """Each half of a row gets optimizer state of its own, as under column-wise sharding."""
    with client.writer(takeover=True) as writer:
        writer.declare(SLICED)
        for column in (0, 2):
            state = {"sum": np.full(len(ids), value + column, np.float32)}
            rows = np.full((len(ids), 2), value, np.float32)
            writer.put("sliced", ids, rows, value, column=column, state=state)


def state_of_slices(client, ids, **version):
    halves = (client.get("sliced", ids, columns=c, state=True, **version) for c in ((0, 2), (2, 4)))
    return [half.state["sum"].tolist() for half in halves]


def start_mirror(source, target, metrics_port):
    """`ps-inspect mirror --watch` of all models, as a process that the caller must end."""
    command = [COMMAND, "mirror", "--watch", "--all-models", "--address", source, "--to", target]
    return subprocess.Popen([*command, f"--metrics-port={metrics_port}"], stdout=subprocess.DEVNULL)
