"""`GapSnapshots`: takes the scheduled snapshots of an unmarked loop.

A snapshot is taken at the end of the gap between two steps, and so holds all that followed the
optimizer. The gap also holds the start of the next step, which a resumed run repeats. So an object
that is drawn from, such as a loader, is saved as it was at the start of the gap. Those objects show
themselves by changing before a run's first forward pass. So does a parameter that the loop writes
before each forward pass. The resumed run writes it once too often, and gets the loaded values back.

That is a guess, and the resumed run checks it: at its first forward pass, each object must be as it
was at that forward pass in the run that took the snapshot.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.fx._symbolic_trace import is_fx_symbolic_tracing

from ps_core.errors import ConflictError, InvalidInputError
from trainer_hooks.base.generators import GENERATORS, set_generators
from trainer_hooks.base.hooks import Hook
from trainer_hooks.base.open_step import OpenStep
from trainer_hooks.stream.state_codec import copy_of, digest
from trainer_hooks.stream.step_ends.parameter_writes import ParameterWrites, Reading
from trainer_hooks.stream.trainer_state import BUFFERS, LOOP, Job

_CURE = "write the loop as `for step in stream.steps(total):`, or call stream.end_step()"
_WRITTEN = "parameters that were written"
_REPEATED = "parameters that a resumed run writes again"
_MOST_COPIED_BYTES = 1 << 30
"""A resumed run keeps no copy of larger parameters, and so raises if it writes them again."""


@dataclass(frozen=True)
class _Moment:
    digests: dict[str, int]
    """Of the job's objects."""
    parameters: Reading
    drawn: dict[str, Any]
    """Copies of the state of the objects that are drawn from."""


class GapSnapshots:
    """It belongs to the training thread."""

    def __init__(
        self,
        job: Job,
        modules: Iterable[nn.Module],
        open_step: OpenStep,
        take: Callable[[dict[str, Any]], object],
    ) -> None:
        """The first of `modules` is the model.

        `take` takes a snapshot, with the given entries in place of the job's own.
        """
        self._job, self._watched, self._open_step, self._take = job, list(modules), open_step, take
        self._writes = ParameterWrites(self._watched[0])
        self._hooks = ExitStack()
        self._drawn: set[str] = set()
        self._beginning: _Moment | None = None  # until the run's first forward pass
        self._gap: _Moment | None = None  # from the last optimizer of a step that is due
        self._generators: dict[str, Any] = {}  # as they were loaded
        self._checks: dict[str, Any] = {}  # for that first forward pass
        self._at_first_pass: dict[str, int] = {}  # digests, which a count of restarts keeps
        self._written: dict[str, int] = {}  # digests of the loaded parameters that the loop writes
        self._copies: dict[str, torch.Tensor] = {}  # of those that it writes as a step begins

    def begin(self, loaded: Mapping[str, Any]) -> None:
        """The run is about to start, from this state if it has resumed."""
        self._checks = dict(loaded.get(LOOP, {}).get("checks", {}))
        self._drawn = set(loaded.get(LOOP, {}).get("drawn", ()))
        self._generators = {name: loaded[name] for name in GENERATORS.keys() & loaded.keys()}
        self._beginning = self._now(checksums=True)
        self._written = self._writes.digests(self._checks.get(_WRITTEN, ()))
        self._copies = self._writes.copies(self._checks.get(_REPEATED, ()), _MOST_COPIED_BYTES)
        self._await_forward()

    def assume_drawn(self, names: Iterable[str]) -> None:
        """For a stream that began after the first batch was drawn."""
        self._drawn.update(names)

    def notes(self) -> dict[str, Any]:
        """What a state must carry on if it is saved before the checks have been made."""
        return {"drawn": sorted(self._drawn), "checks": self._checks}

    @property
    def owes_snapshot(self) -> bool:
        return self._gap is not None

    def after_optimizer(self) -> None:
        """A snapshot is due. If another optimizer follows, this is called again."""
        waiting, self._gap = self._gap, self._now(copied=self._drawn)
        if not waiting:
            self._await_forward()

    def forget_snapshot(self) -> None:
        self._gap = None
        if not self._beginning:
            self._hooks.close()

    def stop(self) -> None:
        self._beginning, self._checks, self._copies = None, {}, {}
        self.forget_snapshot()

    def before_backward(self) -> None:
        """Compiled code calls no forward hook, so there the gap lasts until the backward pass."""
        if self._gap and self._open_step.has_created_rows:
            raise InvalidInputError(
                f"snapshot_every cannot see where the steps of this compiled model end; {_CURE}"
            )
        self._copies = {}  # since the forward pass has used the parameters as they are
        self.end_gap()

    def _await_forward(self) -> None:
        def before_forward(module: nn.Module, *_: object) -> None:
            # An evaluation belongs to the gap, and so does a pipeline's tracing of the model.
            if module.training and torch.is_grad_enabled() and not is_fx_symbolic_tracing():
                self.end_gap()

        for module in self._watched:
            if not isinstance(module, torch.jit.ScriptModule):
                handle = module.register_forward_pre_hook(Hook(before_forward), prepend=True)
                self._hooks.callback(handle.remove)

    def end_gap(self) -> None:
        """The next batch has been drawn, and is about to be trained or never will be."""
        beginning, gap = self._beginning, self._gap
        if not (beginning or gap):
            return
        self._beginning = self._gap = None
        self._hooks.close()
        self._job.catch_up()
        if beginning:
            self._check(beginning)
        if gap:
            self._take_snapshot(gap)

    def _take_snapshot(self, gap: _Moment) -> None:
        now = self._now()
        changed = _changed(gap, now)
        # A loader that was not drawn from in the gap may mean that the gap lay inside a step.
        loaders = {name for name in gap.drawn if name.startswith("stateful[")}
        checked = changed | {n for n in loaders if now.digests.get(n) != self._at_first_pass.get(n)}
        digests = {name: now.digests[name] for name in sorted(checked & now.digests.keys())}
        checks = {
            "digests": digests,
            "unused generators": sorted(GENERATORS.keys() - changed),
            _WRITTEN: sorted(self._writes.counted_since(gap.parameters)),
            _REPEATED: sorted(self._writes.changed_since(gap.parameters)),
        }
        with ExitStack() as cleanup:
            if BUFFERS in gap.drawn and BUFFERS in changed:  # by a forward pass that went unseen
                buffers = self._job.objects()[BUFFERS]
                cleanup.callback(buffers.load_state_dict, copy_of(BUFFERS, buffers.state_dict()))
                buffers.load_state_dict(gap.drawn[BUFFERS])
            self._take(gap.drawn | {LOOP: self.notes() | {"checks": checks}})

    def _check(self, beginning: _Moment) -> None:
        checks, self._checks = self._checks, {}
        # The run that was saved had long since made its iterator, which may draw a seed.
        unused = set(checks.get("unused generators", ()))
        set_generators({name: state for name, state in self._generators.items() if name in unused})
        now = self._now()
        self._at_first_pass = now.digests
        self._drawn |= _changed(beginning, now) | self._writes.since(beginning.parameters)
        copies, self._copies = self._copies, {}
        self._writes.put_back(copies)
        expected = checks.get("digests", {})
        wrong = [name for name in expected if now.digests.get(name) not in (None, expected[name])]
        if checks:
            wrong += sorted(self._written_again(beginning.parameters))[:1]
        if wrong:
            raise ConflictError(
                f"this run would differ from an unbroken one in {', '.join(wrong)}, since the loop "
                f"does not show whether that changes at the end of a step or at the start; {_CURE}"
            )

    def _written_again(self, loaded: Reading) -> set[str]:
        """The parameters that the loop has changed before its first forward pass.

        The saving run saw only the writes that torch counts. So any other counted write here is no
        part of the loop, but a change that the user makes on purpose.
        """
        found = self._writes.digests(self._written)
        unseen = self._writes.changed_since(loaded) - self._writes.counted_since(loaded)
        return unseen | {name for name in found if found[name] != self._written[name]}

    def _now(self, copied: Collection[str] = (), *, checksums: bool = False) -> _Moment:
        states, digests = {}, {}
        for name, each in self._job.objects().items():
            with suppress(InvalidInputError):  # which the snapshot itself reports
                state, view = each.state_dict(), self._job.steady_views.get(name)
                digests[name] = digest(name, view.state_dict() if view else state)
                states[name] = state
        return _Moment(
            digests,
            self._writes.read_all() if checksums else self._writes.read(copied),
            {name: copy_of(name, states[name]) for name in copied if name in states},
        )


def _changed(before: _Moment, after: _Moment) -> set[str]:
    return {name for name, was in before.digests.items() if after.digests.get(name) != was}
