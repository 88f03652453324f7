"""Runs a training job unbroken, killed with -9 and resumed, so that the ends can be compared.

A job is a function of a `Run`. It builds everything, trains in `for step in run.steps(model, ...)`,
and may return more results than the model's own.
"""

import multiprocessing
import os
import random
import signal
import warnings
from concurrent.futures import wait
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist

import trainer_hooks
from tests.support.ranks import RankError, RankPool

SNAPSHOT_EVERY, KILLED_AT, STEPS = 4, 10, 14
RESUMED_AT = 8


class CrashError(Exception):
    """Ends a `with` block as an error does: the last rows go out, unsettled."""


class Run:
    def __init__(self, folder, to=None, *, dies=False, unmarked=False):
        self.folder, self.to, self.dies, self.unmarked = folder, to, dies, unmarked
        self.first = 0

    def steps(self, model, **options):
        self.model = model
        if self.to is None:
            yield from range(STEPS)
            return
        options = {"snapshot_every": SNAPSHOT_EVERY, "takeover": True, "interval": 0.01} | options
        with trainer_hooks.resume(model, **self.to, **options) as stream:
            self.first = stream.step
            for step in range(stream.step, STEPS) if self.unmarked else stream.steps(STEPS):
                await_snapshot(stream)
                if self.dies and step == KILLED_AT:
                    dist.barrier()
                    die()
                yield step


def await_snapshot(stream):
    """So that no snapshot is skipped because the one before it is still in progress."""
    wait(filter(None, [stream._steps.schedule.newest]), 100)


def die():
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for worker in multiprocessing.active_children():
        worker.kill()
    os.kill(os.getpid(), signal.SIGKILL)


def seed(number):
    torch.manual_seed(number)
    random.seed(number)
    np.random.seed(number)


def play(job, run, number):
    from tests.support import recsys

    multiprocessing.current_process().daemon = False  # so that a loader may have workers
    seed(number + dist.get_rank())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        more = job(run) or {}
    state = {key: _full(value) for key, value in {**run.model.state_dict(), **more}.items()}
    tensors = {key: value for key, value in state.items() if torch.is_tensor(value)}
    own = {key: t.detach().clone() for key, t in tensors.items() if type(t) is torch.Tensor}
    return run.first, recsys.whole(
        {key: tensors[key] for key in sorted(tensors.keys() - own)}
    ) | own


def _full(value):
    return value.full_tensor() if hasattr(value, "full_tensor") else value


class Twins:
    def __init__(self, job, ranks, to, folder, *, unmarked=False):
        self._job, self._ranks, self._folder = job, ranks, folder
        self._run = partial(Run, folder, to, unmarked=unmarked)

    def kill(self):
        with RankPool(self._ranks.size) as doomed, pytest.raises(RankError) as ending:
            doomed.run(play, self._job, self._run(dies=True), 0)
        assert str(ending.value).endswith("it died"), str(ending.value)

    def resume(self):
        """With other seeds, so that nothing is right merely because the program made it again."""
        return self._ranks.run(play, self._job, self._run(), 100)

    def unbroken(self):
        return self._ranks.run(play, self._job, Run(self._folder), 0)
