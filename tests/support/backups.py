"""A model with every kind of table, kept beside the server in plain dictionaries."""

import json
import os
import subprocess
from contextlib import ExitStack

import numpy as np

from ps_client import RowBatch, StateField, TableSchema
from tests.support.inspecting import ADAGRAD, COMMAND, ODD_IDS
from tests.support.servers import wait_until

SCHEMAS = [
    TableSchema("ebc.user", 4, state=ADAGRAD),
    TableSchema("half", 3, "float16", 200, state_key="half.weight"),
    TableSchema("brain", 2, "bfloat16", raw_ids=True, state=(StateField("sum", "bfloat16"),)),
    TableSchema("mask", 1, "bool", 200, kind="buffer"),
    TableSchema("odd 'name'/é", 5, "uint8", kind="optimizer"),
]


def row_of(batch, at):
    """As plain values that compare bit for bit."""
    state = {name: values[at].tobytes() for name, values in batch.state.items()}
    raw_id = None if batch.raw_ids is None else int(batch.raw_ids[at])
    return batch.rows[at].tobytes(), int(batch.steps[at]), state, raw_id


def _by_id(batches):
    return {int(id_): row_of(batch, at) for batch in batches for at, id_ in enumerate(batch.ids)}


def on_server(client):
    return {table.name: _by_id(client.scan(table.name, state=True)) for table in client.tables()}


def rows_of(source):
    return {name: _by_id(source.rows(name)) for name in source.tables}


class Model:
    def __init__(self, client, schemas=SCHEMAS, rows=200):
        self.client, self.schemas, self.step = client, list(schemas), 0
        self.rows = {schema.name: {} for schema in schemas}
        self.at = {}
        """By snapshot, the rows as they were."""
        # The one generator whose numbers NumPy will never change: a stored sample has them.
        self._size, self._random = rows, np.random.RandomState(0)

    def change(self, written=None, deleted=0):
        """Take a step in the dictionaries alone: so many rows of each table, or all."""
        self.step += 1
        batches = []
        for schema in self.schemas:
            ids = np.arange(self._size)
            ids = self._random.permutation(ids if schema.num_rows else np.union1d(ids, ODD_IDS))
            batch = self._batch(schema, ids[deleted:][:written], ids[:deleted])
            batches.append((schema.name, batch))
            rows = self.rows.setdefault(schema.name, {})
            rows.update(_by_id([batch]))
            for id_ in batch.deleted.tolist():
                rows.pop(id_, None)
        return batches

    def train(self, written=None, deleted=0):
        """Take a step here and on the server, and then a snapshot that may expire."""
        with self.client.writer(takeover=True) as writer:
            for schema in self.schemas:
                writer.declare(schema)
            writer.put_many(self.change(written, deleted))
            name = writer.cut(self.step, keep=1).result(60).name
        self.at[name] = {table: dict(rows) for table, rows in self.rows.items()}
        return name

    def _batch(self, schema, ids, deleted):
        def values(shape, dtype):
            drawn = self._random.random(shape) * 100
            return drawn < 50 if dtype.kind == "b" else drawn.astype(dtype)

        return RowBatch(
            ids,
            values((len(ids), schema.dim), schema.dtype),
            np.full(len(ids), self.step),
            {f.name: values(f.shape(len(ids), schema.dim), f.dtype) for f in schema.state},
            ids // 2 + self.step if schema.raw_ids else None,
            deleted,
        )


def files(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def named(folder):
    """The files that the manifests account for."""
    texts = [json.loads(path.read_text()) for path in folder.glob("manifests/*.json")]
    tables = [t for text in texts for each in (text, *text["others"]) for t in each["tables"]]
    paths = {part["path"] for table in tables for part in table["parts"]}
    return paths | {f"manifests/{text['number']:010}.json" for text in texts}


def start_backup(log, client, url, *options, environment=None):
    """`ps-inspect backup` as a process, which the caller must end."""
    command = [COMMAND, "backup"]
    command += map(str, (url, "--address", client.address, "--model", client.model, *options))
    with log.open("ab") as output:
        return subprocess.Popen(
            command, stdout=output, stderr=output, env=os.environ | (environment or {})
        )


def reported(log):
    """What a `backup --json` has printed so far."""
    lines = log.read_text().splitlines(keepends=True)
    return [json.loads(line) for line in lines if line.startswith("{") and line.endswith("\n")]


def race_two_watchers(client, url, folder):
    """Two backup watchers wake at the same moments, and each deletes all it may."""
    model, logs = Model(client, SCHEMAS[:3]), [folder / "a.log", folder / "b.log"]
    options = ["--watch", "--json", "--keep", 1, "--keep-hours", 0]
    with ExitStack() as cleanup:
        watchers = [start_backup(log, client, url, *options) for log in logs]
        for watcher in watchers:
            cleanup.callback(watcher.wait)
            cleanup.callback(watcher.kill)
        for _ in range(6):
            name = model.train(written=60, deleted=5)
            for log in logs:
                wait_until(lambda: name in (each["snapshot"] for each in reported(log)))  # noqa: B023
        for watcher in watchers:
            watcher.terminate()
            assert watcher.wait(60) == 0
    # Both have written a backup if they made the very same manifest.
    written = {each["number"] for log in logs for each in reported(log) if each["written"]}
    assert written == {1, 2, 3, 4, 5, 6}
    return model
