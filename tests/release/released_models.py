"""Run with release 0.2.0: fills a shard with models that share files, and prints what it wrote.

The result maps "MODEL/SNAPSHOT", with an empty name for the live rows, to each table's rows.
"""

import copy
import json

import numpy as np

from ps_client import Client

random = np.random.default_rng(0)
clients = {model: Client(model=model) for model in ("kept", "retired")}
live = {model: {"a": {}, "b": {}} for model in clients}
written = {}


def change(model, count, step):
    with clients[model].writer(takeover=True) as writer:
        for table, truth in live[model].items():
            ids = (random.choice(1200, count + 10, replace=False) - 600).tolist()
            rows = random.standard_normal((count, 32)).astype(np.float32)
            writer.put(table, ids[:count], rows, step)
            writer.delete(table, ids[count:], step)
            truth |= {i: row.tobytes().hex() for i, row in zip(ids, rows, strict=False)}
            for gone in ids[count:]:
                truth.pop(gone, None)


def snapshot(model, name):
    clients[model].create_snapshot(name)
    written[f"{model}/{name}"] = copy.deepcopy(live[model])


for model, client in clients.items():
    for table in live[model]:
        client.create_table(table, 32)
for step in range(1, 7):
    for model in clients:
        change(model, 600, step)
for step in range(7, 12):
    change("kept", 5, step)
    snapshot("kept", f"v{step}")
clients["kept"].promote("v8")

# The rollback's rows are in RocksDB, but only the log knows of their tables.
snapshot("retired", "early")
change("retired", 5, 12)
change("kept", 5, 12)
clients["retired"].rollback("early")
live["retired"] = written["retired/early"]
print(json.dumps(written | {f"{model}/": tables for model, tables in live.items()}), flush=True)
