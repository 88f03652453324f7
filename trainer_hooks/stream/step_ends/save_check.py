"""`SaveCheck`: tells whether an unmarked loop flushes, snapshots or closes in the middle of a step.

A run's earlier steps show what the loop does in the gap between its last optimizer and the next
backward pass. An object that changes before the first backward pass, such as a loader, opens a
step. Any other object that has changed in every gap so far, such as a scheduler, closes a step. A
step has ended once all that closes it has changed, and the next batch has not been drawn.

What a loop does only now and then, such as stepping a scheduler after each epoch, shows only after
the save. It may as well open the next step, and a resumed run then repeats it. So the saving run
states what it found at its next backward pass, and the resumed run must find the same at its first.
If the saving run ended before that pass, the resumed run looks for signs of such work itself.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import torch
from torch import nn

from ps_core.errors import ConflictError
from trainer_hooks.base.clock import StepClock
from trainer_hooks.base.generators import GENERATORS
from trainer_hooks.base.hooks import Hook
from trainer_hooks.stream.step_ends.draws import Draws
from trainer_hooks.stream.step_ends.fingerprints import (
    Fingerprints,
    changed,
    digests_of,
    fingerprints_of,
    fingerprints_of_generators,
)
from trainer_hooks.stream.step_ends.parameter_writes import ParameterWrites, Reading
from trainer_hooks.stream.step_ends.periods import Periods
from trainer_hooks.stream.trainer_state import Job

_CURE = "write the loop as `for step in stream.steps(total):`"
_PERIODS = "periods of work in gaps"


class Save(StrEnum):
    FLUSH = "flush"
    SNAPSHOT = "snapshot"
    CLOSE = "close"


@dataclass
class _Moment:
    objects: Fingerprints
    parameters: Reading
    evaluated: Fingerprints = field(default_factory=dict)
    """The generators after the last evaluation that has followed this moment in its gap."""


@dataclass
class _Gap:
    start: _Moment
    at_forward: Fingerprints = field(default_factory=dict)
    """The generators before the forward pass that trains."""
    saves: dict[Save, _Moment] = field(default_factory=dict)


class SaveCheck:
    """It belongs to the training thread."""

    def __init__(
        self,
        job: Job,
        model: nn.Module,
        clock: StepClock,
        notes: Mapping[str, Any],
        expect: Callable[[Save, dict[str, int]], None],
    ) -> None:
        """`notes` are those of the state from which the run has resumed, if any.

        `expect` hears of a save that may have come in mid-step, with the digests that a run which
        resumes from it must find at its first backward pass.
        """
        self._job, self._model, self._clock, self._expect = job, model, clock, expect
        self._expected: dict[str, int] = dict(notes.get("expected", {}))
        self._resumed_from: str | None = notes.get("saved by")
        self._periods = Periods(notes.get(_PERIODS, {}), clock.step if self._resumed_from else None)
        self._writes = ParameterWrites(model)
        self._draws: Draws | None = None  # until the first backward pass
        self._opening: set[str] = set()
        self._closing: set[str] | None = None  # until the first pass that follows an optimizer
        self._swapped: set[str] = set()  # parameters that are written around an evaluation
        self._gaps = 0  # that have ended
        self._at_start = self._now()
        self._gap: _Gap | None = _Gap(_Moment(self._at_start, self._writes.read_all()))
        self._hooks = ExitStack()
        if not isinstance(model, torch.jit.ScriptModule):
            before = model.register_forward_pre_hook(Hook(self._before_forward), prepend=True)
            self._hooks.callback(before.remove)
            self._hooks.callback(model.register_forward_hook(Hook(self._after_forward)).remove)

    def stop(self) -> None:
        self._hooks.close()

    def renewed(self) -> "SaveCheck":
        """Stop, and give a check of the same job that has learnt nothing yet."""
        self.stop()
        return SaveCheck(self._job, self._model, self._clock, {}, self._expect)

    # Saving

    def out_of_step(self, save: Save) -> set[str]:
        """The names of the objects that are not as a step's end leaves them."""
        if not (gap := self._gap):
            return set()
        now, pending = self._now(), set[str]()
        if self._closing:
            pending = self._closing - self._changed_since(gap.start, now)
        elif self._closing is None and self._draws and save is not Save.CLOSE:
            # In a run's first step, any object may be due yet.
            pending = now.keys() - GENERATORS.keys() - changed(self._at_start, now)
        return pending | self._drawn(gap, now, save)

    def has_only_drawn(self) -> bool:
        """Whether the step has ended, and the next batch has been drawn."""
        names = self.out_of_step(Save.CLOSE)
        return bool(names) and names.isdisjoint(self._closing or ())

    def saved(self, save: Save) -> dict[str, Any]:
        """The trainer's state is being saved. Gives the notes to keep with it."""
        if gap := self._gap:
            now = self._now()
            # Of a snapshot and a later flush of the same step, `resume` prefers the snapshot.
            if (snapshot := gap.saves.get(Save.SNAPSHOT)) and (late := self._late(snapshot, now)):
                self._expect(Save.SNAPSHOT, self._digests(late))
            if save is not Save.CLOSE:
                gap.saves[save] = _Moment(now, self._writes.read_all())
        return {"saved by": save.value} if self._draws else {}

    def notes(self) -> dict[str, Any]:
        """To keep with any state. One from before the first backward pass carries the checks on."""
        gap, done = self._gap, set[str]()
        if gap:
            done = self._regular(gap, self._changed_since(gap.start, self._now()))
        checks = {} if self._draws else {"expected": self._expected, "saved by": self._resumed_from}
        return checks | {_PERIODS: self._periods.notes(self._clock.step, done)}

    def _drawn(self, gap: _Gap, now: Fingerprints, save: Save) -> set[str]:
        """It leaves out modules, such as metrics, which an evaluation between steps changes too."""
        start, objects = gap.start, self._job.driven_by_loop()
        if self._draws is None:
            drawn = changed(start.objects, now) - GENERATORS.keys()
        else:
            before = self._draws.baseline(start.objects, start.evaluated)
            drawn = self._draws.made(before, now | gap.at_forward)
            if save is Save.FLUSH:  # which promises no place to go on from, so any doubt counts
                drawn |= changed(before, now) & self._opening
        return {name for name in drawn if not isinstance(objects.get(name), nn.Module)}

    # What training calls

    def after_optimizer(self) -> None:
        self._gap = _Gap(_Moment(self._now(), self._writes.read_in(self._gaps)))

    def _before_forward(self, model: nn.Module, *_: object) -> None:
        if self._gap and _trains(model) and not self._gap.at_forward:
            self._gap.at_forward = fingerprints_of_generators()

    def _after_forward(self, model: nn.Module, *_: object) -> None:
        if self._gap and not _trains(model):
            self._gap.at_forward, evaluated = {}, fingerprints_of_generators()
            for moment in (self._gap.start, *self._gap.saves.values()):
                moment.evaluated = evaluated

    def before_backward(self) -> None:
        if not (gap := self._gap):
            return
        self._check_expected()
        self._gap, now, start = None, self._now(), gap.start
        self._gaps += 1
        at_forward, moved = now | gap.at_forward, self._changed_since(start, now)
        if self._draws is None:
            self._draws, self._opening = Draws(start.objects, at_forward), moved
        else:
            exact = bool(gap.at_forward)
            self._draws.learn(start.objects, start.evaluated, at_forward, exact=exact)
            # A warm-up's scheduler, say, is stepped only for a while.
            closing = moved - self._opening
            self._closing = closing if self._closing is None else closing & self._closing
        for save, moment in gap.saves.items():
            self._judge(save, moment, now, self._draws.names - changed(moment.objects, at_forward))
        if missed := self._periods.record(self._clock.step, self._regular(gap, moved)):
            raise ConflictError(
                f"this loop changes {min(missed)} at regular intervals, but not at the step at "
                f"which the job resumed, so that step was saved before it had ended; {_CURE}"
            )

    def _judge(self, save: Save, moment: _Moment, now: Fingerprints, early: set[str]) -> None:
        """`early` names the objects that the loop had drawn from before it saved."""
        late = self._late(moment, now)
        # An evaluation after the save has moved a generator that training uses too.
        shared = changed(moment.objects, moment.evaluated) & changed(moment.evaluated, now)
        if names := late | early | shared:
            self._expect(save, self._digests(names))
        # The saving run may have died before it could see what followed its last save.
        if save == self._resumed_from and (stepped := late & self._job.schedulers().keys()):
            raise ConflictError(
                f"this loop steps {min(stepped)} after a {save}, so the {save} from which it "
                f"resumed may lack such a step, unlike an unbroken run; {_CURE}"
            )

    def _check_expected(self) -> None:
        found = self._digests(self._expected)
        if wrong := [name for name in found if found[name] != self._expected[name]]:
            raise ConflictError(
                f"this run would differ from an unbroken one in {', '.join(wrong)}, since the "
                f"snapshot from which it resumed was taken in the middle of a step; {_CURE}"
            )
        self._expected = {}

    # Reading the job

    def _late(self, saved: _Moment, now: Fingerprints) -> set[str]:
        """What has changed since a save, and is not known to open a step."""
        # An evaluation writes parameters too, if they have a `max_norm`.
        opening = self._opening.difference(self._writes.names if saved.evaluated else ())
        return self._changed_since(saved, now) - opening

    def _changed_since(self, moment: _Moment, now: Fingerprints) -> set[str]:
        """The objects and parameters, but not the generators, which `Draws` judges."""
        objects = changed(moment.objects, now) - GENERATORS.keys()
        return objects | self._writes.since(moment.parameters)

    def _regular(self, gap: _Gap, names: set[str]) -> set[str]:
        """Those of these names whose changes in the gap may be regular work.

        Other objects may skip a turn by right, such as a record of the best loss. And a parameter
        that is written around an evaluation may get its values back, as from an averaged model.
        """
        parameters = names.intersection(self._writes.names)
        if gap.start.evaluated:
            self._swapped |= parameters
            self._periods.forget(parameters)
        return (parameters - self._swapped) | (names and names & self._job.rate_schedulers())

    def _digests(self, names: Collection[str]) -> dict[str, int]:
        objects = self._job.driven_by_loop() | dict(GENERATORS)
        return digests_of(objects, names) | self._writes.digests(names)

    def _now(self) -> Fingerprints:
        return fingerprints_of(self._job.driven_by_loop()) | fingerprints_of_generators()


def _trains(model: nn.Module) -> bool:
    return model.training and torch.is_grad_enabled()
