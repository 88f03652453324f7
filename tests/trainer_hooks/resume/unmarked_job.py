"""A job whose loop marks no steps, and saves, stops or dies wherever a script says."""

from contextlib import suppress

import pytest
import torch
from torch.optim.lr_scheduler import ExponentialLR

import trainer_hooks
from tests.support.resuming import CrashError, await_snapshot, seed
from tests.support.state_dicts import assert_same_bits
from tests.trainer_hooks.resume.plain_jobs import (
    ROWS,
    Counter,
    adam_for,
    fit,
    net,
)

EPOCH, TOTAL = 3, 9

NAMES_THE_CURE = r".*stream\.steps\("


class Position(Counter):
    def draw(self):
        self.at += 1
        return torch.arange(4) * self.at % ROWS


class Job:
    """`script` maps a step and a place in it to what the loop does there besides training."""

    def __init__(self, data=Position, work=None):
        self._kind, self._work = data, work or {}

    def run(self, to, script=None, *, first_seed=0, **options):
        """Gives the step at which it began, and the model's last state."""
        seed(first_seed)
        self.model, self.data, self.epochs = net(), self._kind(), Counter()
        self.adam = adam_for(self.model)
        self.decay, self.rare = ExponentialLR(self.adam, 0.9), ExponentialLR(self.adam, 0.5)
        self.halving = ExponentialLR(self.adam, 0.5)
        self.stream, self._script = None, script or {}
        if to is None:
            return self._train(0)
        stateful = {
            "data": self.data,
            "epochs": self.epochs,
            "decay": self.decay,
            "rare": self.rare,
            "halving": self.halving,
        }
        self.stream = trainer_hooks.resume(
            self.model, **to, optimizers=[self.adam], stateful=stateful, takeover=True, **options
        )
        with suppress(CrashError), self.stream:
            return self._train(self.stream.step)

    def _train(self, first):
        for step in range(first, TOTAL):
            self._reach(step, "start")
            ids = self.data.draw()
            if self._reach(step, "drawn"):
                break
            fit(self.model, self.adam, ids)
            if self._reach(step, "before the scheduler"):
                break
            self.decay.step()
            self._reach(step, "before the epoch's end")
            if step % EPOCH == EPOCH - 1:
                self.rare.step()
            if self._reach(step, "end"):
                break
            self._reach(step, "after the end")
        return first, self.model.state_dict()

    def _reach(self, step, place):
        """True if the loop is to end here."""
        if self.stream:
            await_snapshot(self.stream)
        self._work.get(place, lambda *_: None)(self, step)
        return stop in [action(self) for action in self._script.get((step, place), ())]

    def assert_goes_on_at(self, step, to):
        first, state = self.run(to, first_seed=1)
        assert first == step
        assert_same_bits(state, self.run(None)[1])


def stop(job):
    return stop


def crash(job):
    raise CrashError


def kill(job):
    """Nothing more is sent."""
    job.stream._writer.close(60, settle=False)
    raise CrashError


def flush(job):
    job.stream.flush()


def snapshot(job):
    job.stream.snapshot(f"at-{job.stream.step}")


def async_snapshot(job):
    job.stream.async_snapshot().result(60)


def slow(*values):
    return pytest.param(*values, marks=[pytest.mark.slow, pytest.mark.thorough])


def shrink(job, step):
    with torch.no_grad():
        job.model[2].weight.mul_(0.9)
