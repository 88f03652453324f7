"""`python -m tests.chaos.actors`: the parent of shards, and of the writers and their follower."""

import pickle
import sys
import threading
import time
from dataclasses import asdict
from pathlib import Path

import numpy as np

from ps_client import Client, IdRange, errors, events
from ps_client.writer import batcher, link
from ps_server.__main__ import main as run_server
from ps_server.process import cli  # noqa: F401 - which `run_server` would import
from tests.chaos import model, sabotage
from tests.support.processes import fork_on_request, in_background
from tests.support.tables import DictSource, Mirror


def shard(data_dir, *flags):
    sabotage.add_crash_points(Path(data_dir))
    sys.argv[1:] = ["--data-dir", data_dir, *flags]
    run_server()


class Trainer:
    """One rank. It trains up to a limit, which the harness moves."""

    def __init__(self, address, run, rank, takeover):
        link._SILENCE_SECONDS = 2.0  # or each silent drop would take ten seconds to notice
        batcher.LOGGED_BYTES = 0  # or no full send would be large enough to skip the log
        self._run, self._rank = run, rank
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
            takeover=takeover,
            paced=True,
            dirty_limit=550,
        )
        for source in self._sources.values():
            self._writer.track(source)
        self._moving = threading.Condition()
        self._step = self._limit = self._pause = 0
        self._train(0)
        in_background(self._train_forever)

    def _train(self, step):
        for table, (written, deleted) in model.changes(self._run, self._rank, step).items():
            source = self._sources[table]
            with source.lock:
                source.step = step
                source.set(written, model.values(self._run, written, step))
                for gone in deleted:
                    source.rows.pop(gone, None)
            self._writer.mark(source, written + deleted)
        self._writer.advance(step)

    def _train_forever(self):
        while True:
            with self._moving:
                self._moving.wait(self._pause)
                self._moving.wait_for(lambda: self._step < self._limit)
            self._train(self._step + 1)
            self._step += 1

    def train_to(self, limit, pause):
        with self._moving:
            self._limit, self._pause = limit, pause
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
        saved = pickle.loads(self._path.read_bytes()) if self._path.exists() else ({}, None)
        self._mirror.tables, self._cursor = saved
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
            draft.write_bytes(pickle.dumps((self._mirror.tables, self._cursor)))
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
        """In the form of `model.observe`."""
        seen = {}
        with self._lock:
            for table, rows in self._mirror.tables.items():
                seen |= model.observe(
                    table, list(rows), np.frombuffer(b"".join(rows.values()), "f4")
                )
        return seen


if __name__ == "__main__":
    fork_on_request(sabotage.break_code, shard=shard, trainer=Trainer, follower=Follower)
