"""A program written against a release, which checks its own results. Never bring it up to date.

It runs in an empty folder, against an empty model at PS_ADDRESS.
"""

import contextlib
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np

import ps_client
from ps_client import Client, StateField, TableSchema, errors, events
from ps_core.errors import FencedError

IDS = [-(2**63), *range(-50, 250), 2**63 - 1]
client = Client()


def rows_at(step, ids=IDS):
    return np.float32([[step, i % 1000, -step, 0.5] for i in ids])


def as_dict(ids, rows):
    return dict(zip(map(int, ids), rows.tolist(), strict=True))


def stored(table, reader=client, **options):
    return {
        i: row for b in reader.scan(table, **options) for i, row in as_dict(b.ids, b.rows).items()
    }


def follow(rows, cursor, step):
    """Returns the new cursor, and whether it took a full copy."""
    copied = False
    with client.subscribe(["user"], cursor) as subscription:
        while event := subscription.poll(60):
            copied |= isinstance(event, events.CopyStarted)
            if isinstance(event, events.Changes):
                rows.update(as_dict(event.batch.ids, event.batch.rows))
                for gone in event.batch.deleted.tolist():
                    rows.pop(gone, None)
            elif isinstance(event, events.Position) and not event.loading:
                if event.progress.step == step:
                    return subscription.cursor, copied
    raise AssertionError(f"never reached step {step}")


@contextlib.contextmanager
def refused(kind):
    try:
        yield
    except kind:
        return
    raise AssertionError(f"no {kind.__name__}")


def inspect(*arguments):
    """Run `ps-inspect` of the same release as the imported client."""
    project = tomllib.loads((Path(ps_client.__file__).parents[1] / "pyproject.toml").read_text())
    module, main = project["project"]["scripts"]["ps-inspect"].split(":")
    command = [sys.executable, "-c", f"from {module} import {main}; {main}()", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


# Two ranks share one table by ids and another by columns.
ranks = [client.writer("first", rank=rank, world_size=2) for rank in range(2)]
for rank, writer in enumerate(ranks):
    writer.declare(TableSchema("tables.user", 4), replace=True)
    writer.declare(TableSchema("wide", 8, state=(StateField("sum", per_row=True),)))
    writer.put("tables.user", IDS[rank::2], rows_at(1, IDS[rank::2]), step=1)
    writer.end_replace("tables.user")
    state = {"sum": np.full(len(IDS), 1 + 2 * rank, np.float32)}
    writer.put("wide", IDS, rows_at(rank), step=1, column=4 * rank, state=state)
for writer in ranks * 2:
    writer.flush()
early = as_dict(IDS, rows_at(1))
assert stored("user") == early and client.count("user") == len(IDS)
wide = client.get("wide", [*IDS, 999], state=True)
assert wide.found.tolist() == [True] * len(IDS) + [False]
assert np.array_equal(wide.rows[:-1], np.hstack([rows_at(0), rows_at(1)]))
assert set(wide.state["sum"][:-1].tolist()) == {2.0}
assert (client.progress().step, client.progress().settled) == (1, True)

# A follower takes one copy, and then resumes from its cursor.
followed = {}
cursor, copied = follow(followed, None, 1)
assert copied and followed == early
assert client.create_snapshot("early").complete
for rank, writer in enumerate(ranks):
    writer.put("tables.user", IDS[rank:20:2], rows_at(2, IDS[rank:20:2]), step=2)
    writer.delete("tables.user", [100 + rank], step=2)
    writer.flush()
late = {i: row for i, row in early.items() if i not in (100, 101)}
late |= as_dict(IDS[:20], rows_at(2, IDS[:20]))
cursor, copied = follow(followed, cursor, 2)
assert not copied and followed == late == stored("user")
assert stored("user", snapshot="early") == early

# Errors keep their classes.
with refused(errors.NotFoundError):
    client.get("absent", [1])
with refused(errors.ConflictError):
    client.create_table("wide", 12)
with client.writer(takeover=True) as usurper:
    usurper.put("tables.user", [0], rows_at(3, [0]), step=3)
for writer in ranks:
    with refused(FencedError), writer:
        writer.put("tables.user", [0], rows_at(4, [0]), step=4)

# Files and rollback.
inspect("export", "early.parquet", "user", "--snapshot", "early")
inspect("import", "early.parquet", "--model", "imported")
with Client(model="imported") as imported:
    assert stored("user", imported) == early
assert client.rollback("early").progress.step == 1
assert stored("user") == early
client.delete_snapshot("early")
client.drop_table("wide")
assert [table.name for table in client.tables()] == ["tables.user"] and not client.snapshots()
assert all(shard["counters"] for shard in client.stats())
print("all as expected")
