"""The processes: `python -m tests.chaos.actors shard|trainer|follower ...`.

A trainer or follower answers each JSON line on stdin with one on stdout.
"""

import json
import os
import sys
import threading
import time
from dataclasses import asdict
from pathlib import Path

import numpy as np

from ps_client import Client, IdRange, errors, events
from ps_client.sending import link
from tests.chaos import model, sabotage
from tests.support.tables import DictSource, Mirror


def answer(actor):
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(actor, method)(*arguments)), flush=True)
    os._exit(0)


def in_background(work):
    def run():
        try:
            work()
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(1)

    threading.Thread(target=run, daemon=True).start()


class Trainer:
    """One rank. It trains without pause up to a limit, which the harness moves."""

    def __init__(self, address, run, rank, takeover):
        link._SILENCE_SECONDS = 2.0  # or each silent drop would take ten seconds to notice
        self._run, self._rank = int(run), int(rank)
        half = (self._rank * model.WIDTH, (self._rank + 1) * model.WIDTH)
        own = IdRange(modulus=model.RANKS, remainder=self._rank)
        self._sources = {
            "rows": DictSource("rows", model.WIDTH, id_range=own),
            "halves": DictSource("halves", model.RANKS * model.WIDTH, half),
        }
        self._writer = Client(address).writer(
            f"run-{run}",
            rank=self._rank,
            world_size=model.RANKS,
            takeover=takeover == "True",
            paced=True,
            dirty_limit=550,
        )
        for source in self._sources.values():
            self._writer.track(source)
        self._moving = threading.Condition()
        self._step = self._limit = 0
        self._train(0)
        in_background(self._train_forever)

    def _train(self, step):
        for table, (written, deleted) in model.changes(self._run, self._rank, step).items():
            source = self._sources[table]
            with source.lock:
                source.step = step
                source.set(written, [model.values(self._run, i, step) for i in written])
                for gone in deleted:
                    source.rows.pop(gone, None)
            self._writer.mark(source, written + deleted)
        self._writer.advance(step)

    def _train_forever(self):
        while True:
            with self._moving:
                self._moving.wait_for(lambda: self._step < self._limit)
            self._train(self._step + 1)
            self._step += 1
            time.sleep(0.01)

    def train_to(self, limit):
        with self._moving:
            self._limit = limit
            self._moving.notify()

    def halt(self):
        """Begin no further step. Gives the one at which it will stand."""
        with self._moving:
            self._limit = min(self._limit, self._step + 1)
            return self._limit

    def status(self):
        return asdict(self._writer.stats()) | {"step": self._step}

    def flush(self, timeout):
        try:
            return self._writer.flush(timeout)
        except errors.PSError as error:
            return f"{type(error).__name__}: {error}"


class Follower:
    """Keeps its rows and its cursor together in a file, from which it resumes after a crash."""

    def __init__(self, address, path):
        self._path, self._mirror, self._lock = Path(path), Mirror(), threading.RLock()
        saved = json.loads(self._path.read_text()) if self._path.exists() else {}
        for table, rows in saved.get("tables", {}).items():
            self._mirror.tables[table] = {int(i): bytes.fromhex(row) for i, row in rows.items()}
        self._cursor = saved.get("cursor")
        self._subscription = Client(address).subscribe(cursor=self._cursor)
        self._steps, self._backwards, self._received = {}, [], 0
        in_background(self._follow)

    def _follow(self):
        saved_at = 0
        for event in self._subscription:
            with self._lock:
                self._mirror.apply(event, self._subscription.placement)
                self._mirror.history.clear()
                self._watch_order(event)
                self._cursor = self._subscription.cursor
                if isinstance(event, events.Changes):
                    self._received += len(event.batch.ids) + len(event.batch.deleted)
            if time.monotonic() - saved_at > 0.3:
                saved_at = time.monotonic()
                self.save()

    def save(self):
        with self._lock:
            draft = self._path.with_suffix(".new")
            draft.write_text(json.dumps(self.rows() | {"cursor": self._cursor}))
            draft.rename(self._path)

    def _watch_order(self, event):
        if isinstance(event, events.CopyStarted) and event.reason != "log_trimmed":
            self._steps[event.table.name, event.shard] = {}
        elif isinstance(event, events.Changes):
            newest = self._steps.setdefault((event.table, event.shard), {})
            for key, version in model.observe(
                event.table, event.batch.ids, event.batch.rows
            ).items():
                if version == "torn" or version < newest.get(key, version):
                    self._backwards.append(f"{key} went from {newest.get(key)} to {version}")
                else:
                    newest[key] = version

    def status(self):
        position = self._mirror.position
        progress = asdict(position.progress) if position and not position.loading else {}
        return {"progress": progress, "backwards": self._backwards[:3], "received": self._received}

    def rows(self):
        with self._lock:
            tables = self._mirror.tables.items()
            return {"tables": {t: {i: row.hex() for i, row in rows.items()} for t, rows in tables}}


def read_rows(answer):
    """A follower's `rows`, in the form of `model.observe`."""
    seen = {}
    for table, rows in answer["tables"].items():
        arrays = [np.frombuffer(bytes.fromhex(row), np.float32) for row in rows.values()]
        seen |= model.observe(table, rows, arrays)
    return seen


if __name__ == "__main__":
    role = sys.argv.pop(1)
    sabotage.break_code(role)
    if role == "shard":
        from ps_server.__main__ import main

        sabotage.add_crash_points(Path(sys.argv[sys.argv.index("--data-dir") + 1]))
        main()
    answer({"trainer": Trainer, "follower": Follower}[role](*sys.argv[1:]))
