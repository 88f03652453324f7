"""Plain dictionaries from id to a row's bytes: the independent truth in client and server tests."""

import threading

import numpy as np

from ps_client import IdRange, RowBatch, TableSchema, events


def random_rows(count, dim=4, seed=0, dtype="float32"):
    return np.random.default_rng(seed).standard_normal((count, dim)).astype(dtype)


def as_dict(ids, rows):
    return {int(i): row.tobytes() for i, row in zip(ids, rows, strict=True)}


def contents(client, table, **options):
    found = {}
    for batch in client.scan(table, **options):
        assert not found or batch.ids[0] > next(reversed(found))
        found.update(as_dict(batch.ids, batch.rows))
    return found


def put_once(client, table, ids, rows, step=1, **options):
    with client.writer(**options) as writer:
        writer.put(table, ids, rows, step=step)
    return as_dict(ids, rows)


class DictSource:
    """A `RowSource` over a dictionary, standing in for a trainer's table."""

    def __init__(self, name="t", dim=4, columns=None, id_range=None):
        self.schema = TableSchema(name, dim)
        self.columns = columns or (0, dim)
        self.id_range = id_range or IdRange()
        self.rows = {}
        self.step = 0
        self.lock = threading.RLock()

    def set(self, ids, rows):
        with self.lock:
            self.rows.update(as_dict(ids, rows))

    def ids_from(self, first, limit):
        with self.lock:
            return np.array(sorted(i for i in self.rows if i >= first)[:limit], np.int64)

    def read(self, ids):
        with self.lock:
            here = np.array([i in self.rows for i in ids.tolist()], bool)
            data = b"".join(self.rows[i] for i in ids[here].tolist())
            rows = np.frombuffer(data, np.float32).reshape(-1, self.columns[1] - self.columns[0])
            steps = np.full(len(rows), self.step)
        return RowBatch(ids[here], rows, steps, deleted=ids[~here], column=self.columns[0])


class Mirror:
    """The simplest correct follower."""

    def __init__(self):
        self.tables = {}
        self.history = []
        self.position = None
        self._unseen = {}

    def apply(self, event, placement):
        self.history.append(event)
        match event:
            case events.CopyStarted(table, shard):
                ids = np.array(list(self.tables.setdefault(table.name, {})), np.int64)
                self._unseen[table.name, shard] = set(
                    ids[placement.shard_of(ids) == shard].tolist()
                )
            case events.Changes(table, batch, _, shard):
                rows = self.tables.setdefault(table, {})
                rows.update(as_dict(batch.ids, batch.rows))
                self._unseen.get((table, shard), set()).difference_update(batch.ids.tolist())
                for gone in batch.deleted.tolist():
                    rows.pop(gone, None)
            case events.CopyFinished(table, shard, complete):
                for gone in self._unseen.pop((table, shard)):
                    if complete:
                        self.tables[table].pop(gone, None)
            case events.TableDropped(table):
                self.tables.pop(table, None)
            case events.Position():
                self.position = event

    def follow(self, subscription, step, run=None):
        """Apply events until the position is at this step, and whole."""
        for _ in range(100_000):
            event = subscription.poll(60)
            assert event is not None
            self.apply(event, subscription.placement)
            if isinstance(event, events.Position) and not event.loading:
                if event.progress.step == step and run in (None, event.progress.run):
                    return self
        raise AssertionError(f"never reached step {step}")

    def seen(self, kind):
        return [event for event in self.history if isinstance(event, kind)]
