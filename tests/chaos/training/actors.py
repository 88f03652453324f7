"""`python -m tests.chaos.training.actors`: the parent of a job's ranks, twins and replicas."""

import contextlib
import os
import threading
import time
from collections import Counter
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo  # which the first optimizer would import
import torch.distributed as dist

import serving_hooks
import trainer_hooks
from ps_client import errors
from tests.chaos import sabotage
from tests.chaos.training import models
from tests.chaos.training.cluster import RANKS
from tests.support.processes import fork_on_request, in_background

_FLUSH_EVERY, _SNAPSHOT_EVERY = 7, 20


def _join(kind, folder, rank, seed):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS))
    # Or gloo's thread preempts the one that holds its lock, and spins for that lock.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    patience = timedelta(seconds=180)
    dist.init_process_group("gloo", f"file://{folder}/store", patience, RANKS, rank)
    return models.Training(kind, Path(folder, "ssd"), seed)


class Twin:
    """A rank of the same job that never streams and never fails."""

    def __init__(self, kind, folder, rank):
        self._training, self._state = _join(kind, folder, rank, seed=0), {}

    def _next(self):
        old, looked_up = self._state, {}
        if old:
            self._training.step(lambda: looked_up.update(self._training.on_ssd()))
        new = self._state = self._training.state()
        changes = {key: new.get(key) for key in {*old, *new} if old.get(key) != new.get(key)}
        return changes, {key: row for key, row in looked_up.items() if row != old.get(key)}

    def advance(self, steps):
        return [self._next() for _ in range(steps)]


class Rank:
    def __init__(self, kind, folder, rank, address, resume, takeover, backup=None):
        # Under another seed, all that `resume` leaves out is wrong.
        self._training = training = _join(kind, folder, rank, seed=100 * resume)
        self._reached = os.open(Path(folder, f"reached-{rank}"), os.O_WRONLY | os.O_CREAT)
        options = {"address": address, "interval": 0.05, "takeover": takeover}
        options |= {"optimizers": training.optimizers, "stateful": training.stateful}
        options |= {"snapshot_every": _SNAPSHOT_EVERY, "keep_snapshots": 2}
        options |= {"backup": backup} if backup else {}
        start = trainer_hooks.resume if resume else trainer_hooks.attach
        self._stream = start(training.model, **options)
        self._step = self._stream.step

    def train_to(self, limit, flushing):
        while self._step < limit:
            os.pwrite(self._reached, b"%12d" % (self._step + 1), 0)
            self._training.step()
            self._step += 1
            if flushing and self._step % _FLUSH_EVERY == 0:
                with contextlib.suppress(errors.FlushTimeoutError):
                    self._stream.flush(0.1)

    def flush(self):
        try:
            self._stream.flush(90)
        except errors.PSError as error:
            return f"{type(error).__name__}: {error}"
        return None

    def begin_snapshot(self, name):
        self._snapshot = self._stream.async_snapshot(name)

    def snapshot_failure(self):
        return (error := self._snapshot.exception(90)) and f"{type(error).__name__}: {error}"

    def state(self):
        return self._training.state()

    def stats(self):
        return asdict(self._stream.stats())


class Attempt:
    """A rank that is expected to be refused."""

    def __init__(self, kind, folder, rank, address):
        self._arguments = kind, folder, rank, address, True, True

    def refusal(self):
        try:
            return f"it went on from step {Rank(*self._arguments).stats()['step']}"
        except errors.PSError as error:
            return str(error)


class Replica:
    """An int8 model that follows live or, with a label, predicts again and again."""

    def __init__(self, kind, address, label, pause):
        self._pause = pause
        self._kind, self._model = kind, models.served(kind)
        self._replica = serving_hooks.follow(self._model, address, label=label)
        self._predictions, self._lock = Counter(), threading.Lock()
        if label:
            in_background(self._serve)

    def _serve(self):
        self._replica.wait_until_ready()
        while True:
            prediction = self.predict()
            with self._lock:
                self._predictions[prediction] += 1
            time.sleep(self._pause)

    def predict(self):
        return models.prediction(self._model)

    def predictions(self):
        with self._lock:
            return dict(self._predictions)

    def prediction_at(self, state):
        return models.prediction_at(self._kind, state)

    def stats(self):
        return asdict(self._replica.stats())


if __name__ == "__main__":
    torch.set_num_threads(1)
    fork_on_request(sabotage.break_code, twin=Twin, rank=Rank, attempt=Attempt, replica=Replica)
