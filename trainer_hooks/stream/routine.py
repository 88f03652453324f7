"""`Routine`: tells whether a loop that never says where its steps end saves in the middle of one.

A step of such a loop ends somewhere in the gap between its last optimizer and the next backward
pass. A run's earlier steps show what the loop does there. An object that changes before the first
backward pass, such as a loader, opens a step. Any other object that has changed in every gap so
far, such as a scheduler, closes a step. A step has ended once all that closes it has changed, and
the next batch has not been drawn.

What a loop does only now and then, such as stepping a scheduler after each epoch, shows only after
the save. It may as well open the next step, and a resumed run then repeats it. So the saving run
states what it found at its next backward pass, and the resumed run must find the same at its first.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from enum import StrEnum
from typing import Any

import torch
from torch import nn

from ps_core.errors import ConflictError
from trainer_hooks.base.generators import GENERATORS
from trainer_hooks.base.hooks import Hook
from trainer_hooks.stream.draws import Draws
from trainer_hooks.stream.marks import Mark, changed, digests_of, marks_of, marks_of_generators
from trainer_hooks.stream.parameter_writes import ParameterWrites
from trainer_hooks.stream.trainer_state import Job

_CURE = "write the loop as `for step in stream.steps(total):`"
_PARAMETERS = "the model's parameters"


class Save(StrEnum):
    FLUSH = "flush"
    SNAPSHOT = "snapshot"
    CLOSE = "close"


class Routine:
    """It belongs to the training thread."""

    def __init__(
        self,
        job: Job,
        model: nn.Module,
        notes: Mapping[str, Any],
        doubt: Callable[[Save, dict[str, int]], None],
    ) -> None:
        """`notes` are those of the state from which the run has resumed, if any.

        `doubt` hears of a save that may have come in mid-step, with the digests that a run which
        resumes from it must find at its first backward pass.
        """
        self._job, self._doubt = job, doubt
        self._expected: dict[str, int] = dict(notes.get("expected", {}))
        self._resumed_from: str | None = notes.get("saved by")
        self._draws: Draws | None = None  # until the first backward pass
        self._opening: set[str] = set()
        self._closing: set[str] | None = None  # until the first pass that follows an optimizer
        self._start = self._marks = self._now()  # the latter from the start of the gap
        self._in_gap = True
        self._at_forward: dict[str, Mark] = {}  # the generators before the gap's training pass
        self._evaluated: dict[str, Mark] = {}  # and after its last evaluation
        self._saves: dict[Save, dict[str, Mark]] = {}  # in this gap
        self._writes = ParameterWrites(model)  # since the start of the gap
        self._hooks = ExitStack()
        if not isinstance(model, torch.jit.ScriptModule):
            before = model.register_forward_pre_hook(Hook(self._before_forward), prepend=True)
            self._hooks.callback(before.remove)
            self._hooks.callback(model.register_forward_hook(Hook(self._after_forward)).remove)

    def stop(self) -> None:
        self._hooks.close()

    # Saving

    def out_of_step(self, save: Save) -> set[str]:
        """The names of the objects that are not as a step's end leaves them."""
        if not self._in_gap:
            return set()
        now = self._now()
        if self._closing is not None:
            pending = self._closing - changed(self._marks, now) - self._written()
        elif self._draws and save is not Save.CLOSE:  # in a run's first step, any may be due yet
            pending = now.keys() - GENERATORS.keys() - changed(self._start, now)
        else:
            pending = set()
        return pending | self._drawn(now, save)

    def has_only_drawn(self) -> bool:
        """Whether the step has ended, and the next batch has been drawn."""
        names = self.out_of_step(Save.CLOSE)
        return bool(names) and names.isdisjoint(self._closing or ())

    def saved(self, save: Save) -> dict[str, Any]:
        """The trainer's state is being saved. Gives the notes to keep with it."""
        if self._in_gap:
            now = self._now()
            # Of a snapshot and a later flush of the same step, `resume` takes the snapshot.
            if late := self._late(self._saves.get(Save.SNAPSHOT, {}), now):
                self._doubt(Save.SNAPSHOT, self._digests(late))
            self._saves[save], self._evaluated = now, {}
        return {"saved by": save.value} if self._draws else {}

    def notes(self) -> dict[str, Any]:
        """What a state must carry on if it is saved before the run's first backward pass."""
        return {} if self._draws else {"expected": self._expected, "saved by": self._resumed_from}

    def _drawn(self, now: dict[str, Mark], save: Save) -> set[str]:
        """It leaves out modules, such as metrics, which an evaluation between steps changes too."""
        objects, moved = self._job.driven_by_loop(), changed(self._marks, now)
        if self._draws is None:
            drawn = moved - GENERATORS.keys()
        else:
            drawn = self._draws.made(self._marks, now | self._at_forward)
            if save is Save.FLUSH:  # which promises no place to go on from, so any doubt counts
                drawn |= moved & self._opening
        return {name for name in drawn if not isinstance(objects.get(name), nn.Module)}

    # What training calls

    def after_optimizer(self) -> None:
        self._marks, self._in_gap = self._now(), True
        self._writes.reset()
        self._at_forward, self._evaluated, self._saves = {}, {}, {}

    def _before_forward(self, model: nn.Module, *_: object) -> None:
        if self._in_gap and _trains(model) and not self._at_forward:
            self._at_forward = marks_of_generators()

    def _after_forward(self, model: nn.Module, *_: object) -> None:
        """What the model has just evaluated was no batch for the next step."""
        if self._in_gap and not _trains(model):
            self._evaluated, self._at_forward = marks_of_generators(), {}
            self._marks = self._marks | self._evaluated

    def before_backward(self) -> None:
        if not self._in_gap:
            return
        self._check_expected()
        self._in_gap, now = False, self._now()
        at_forward, moved = now | self._at_forward, changed(self._marks, now) - GENERATORS.keys()
        moved |= self._written()
        if self._draws is None:
            self._draws, self._opening = Draws(self._marks, at_forward), moved
            self._judge_saves(now, self._draws.names)
            return
        self._draws.learn(self._marks, at_forward, exact=bool(self._at_forward))
        self._writes.narrow()
        # A warm-up's scheduler, say, is stepped only for a while.
        self._closing = moved - self._opening if self._closing is None else moved & self._closing
        self._judge_saves(now, self._draws.names)

    def _judge_saves(self, now: dict[str, Mark], drawn: set[str]) -> None:
        saves, self._saves = self._saves, {}
        for save, marks in saves.items():
            late = self._late(marks, now)
            early = drawn - changed(marks, now | self._at_forward)
            # An evaluation after the save has moved a generator that training uses too.
            shared = changed(marks, self._evaluated) & changed(self._evaluated, now)
            if names := late | early | shared:
                self._doubt(save, self._digests(names))
            if save == self._resumed_from:
                self._refuse_habit(save, late)

    def _late(self, saved: dict[str, Mark], now: dict[str, Mark]) -> set[str]:
        """The objects that have changed since a save, and are not known to open a step."""
        return changed(saved, now) - self._opening - GENERATORS.keys()

    # Checking a resumed run

    def _check_expected(self) -> None:
        found = self._digests(self._expected)
        if wrong := [name for name in found if found[name] != self._expected[name]]:
            raise ConflictError(
                f"this run would differ from an unbroken one in {', '.join(wrong)}, since the "
                f"snapshot from which it resumed was taken in the middle of a step; {_CURE}"
            )
        self._expected = {}

    def _refuse_habit(self, save: Save, late: set[str]) -> None:
        """The saving run may have died before it could see what followed its last save."""
        if stepped := late & self._job.schedulers().keys():
            raise ConflictError(
                f"this loop steps {min(stepped)} after a {save}, so the {save} from which it "
                f"resumed may lack such a step, unlike an unbroken run; {_CURE}"
            )

    def _digests(self, names: Collection[str]) -> dict[str, int]:
        return digests_of(self._job.driven_by_loop() | dict(GENERATORS), names)

    def _written(self) -> set[str]:
        """The parameters, if the loop has written any by hand in this gap, as to clip them."""
        return {_PARAMETERS} if self._writes.any() else set()

    def _now(self) -> dict[str, Mark]:
        return marks_of(self._job.driven_by_loop()) | marks_of_generators()


def _trains(model: nn.Module) -> bool:
    return model.training and torch.is_grad_enabled()
