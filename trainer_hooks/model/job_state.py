"""`JobState`: everything around a model's tables that a careful user would put in a checkpoint."""

import weakref
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ps_core.errors import InvalidInputError
from trainer_hooks.base.modules import is_a
from trainer_hooks.base.options import Stateful, StreamOptions
from trainer_hooks.base.ranks import Ranks
from trainer_hooks.capture.inventory import Inventory
from trainer_hooks.capture.optimizer_wrappers import flattened, held_by
from trainer_hooks.model.companions import Companions, find_companions
from trainer_hooks.model.ddp_state import DDPState
from trainer_hooks.model.fused_state import CollisionHistories, FusedState
from trainer_hooks.model.metric_state import MetricState
from trainer_hooks.model.module_state import Buffers, ExtraState
from trainer_hooks.model.optimizer_state import (
    KeyedState,
    OptimizerState,
    settings_of,
    update_group,
)
from trainer_hooks.model.parameters import FrozenParameters, Gradients, Parameters, depends_on_plan
from trainer_hooks.stream.state_codec import digest
from trainer_hooks.stream.trainer_state import BUFFERS, Job

FUSED = "the fused optimizers"
HISTORIES = "the ids that MCH has seen"
DDP = "the state of DDP"
GRADIENTS = "the gradients"
SCALER = "the GradScaler"
_FROZEN = "which parameters are frozen"
ROSTER = "roster"
"""The key of three lists of names: the optimizers that `resume` must be given or find, the objects
that the program built after the stream, and the optimizers whose state was not saved."""


class JobState(Job):
    """Its objects have the same names in every run of a program, and load in the order given."""

    def __init__(self, model: nn.Module, options: StreamOptions, ranks: Ranks) -> None:
        super().__init__(options.stateful)
        self.options = options
        self._buffers: Buffers | None = None
        self.parameters = Parameters(model)
        self.fused, self.gradients = FusedState(model), Gradients(self._trained)
        self.ddp = DDPState(model)
        self._of_model: dict[str, Stateful] = {
            DDP: self.ddp,
            _FROZEN: FrozenParameters(self.parameters),
            FUSED: self.fused,
            HISTORIES: CollisionHistories(model),
        }
        if options.dense:
            self._of_model["the model's extra state"] = ExtraState(model)
            self._of_model[BUFFERS] = self._buffers = Buffers(model, ranks)
        metrics = MetricState({"model": model} | self._stateful)
        # These come last, since a TorchRec metric's own `state_dict` applies its waiting updates.
        self._metrics: dict[str, Stateful] = {"the metrics": metrics} if metrics.metrics else {}
        self.optimizers: dict[str, OptimizerState] = {}
        self._companions: dict[str, Stateful] = {}
        self._seen = weakref.WeakSet[Any]()
        self._searched_for: set[str] = set()
        self._late: set[str] = set()
        self._unsaved: set[str] = set()
        self.awaited: dict[str, Any] = {}
        """Saved state of objects that the program has yet to build."""
        self._add_optimizers(options.optimizers)
        self.given = [name for name, each in self.optimizers.items() if not held_by(each.optimizer)]
        self.found: list[Optimizer] = []
        """The optimizers that were not given."""
        if options._resumable:
            found = self._search()
            self.found = found.optimizers
            self._add(found)
            self._add_scaler(found)

    # For the stream

    def watch(self, inventory: Inventory, cleanup: ExitStack) -> None:
        """A collective. Call it after any loading, when the model is ready to train."""
        if self._buffers and self.options._resumable:
            self._buffers.note_constants()
        for each in self.optimizers.values():
            each.in_tables = inventory.optimizers.in_tables.get(each.optimizer, {})
        self.ddp.watch(inventory.binding.clock.open_step, cleanup)
        self.gradients.watch(inventory.binding.clock.open_step)
        cleanup.callback(register_optimizer_step_pre_hook(self._before_step).remove)

    def objects(self) -> dict[str, Stateful]:
        around = self.optimizers | self._companions | {GRADIENTS: self.gradients}
        return self._of_model | around | super().objects() | self._metrics

    def driven_by_loop(self) -> dict[str, Stateful]:
        companions = self._companions.items()
        stepped = {name: each for name, each in companions if not isinstance(each, KeyedState)}
        return stepped | super().driven_by_loop()

    def settings(self) -> dict[str, Stateful]:
        optimizers = self.optimizers.items()
        rates = {f"the settings of {name}": _Settings(each.optimizer) for name, each in optimizers}
        return {**rates, _FROZEN: self._of_model[_FROZEN]}

    def state_dict(self) -> dict[str, Any]:
        needed = [
            name
            for name, each in self.optimizers.items()
            if (name in self.given or each.optimizer.state)
            and name not in self._late
            and not held_by(each.optimizer)
        ]
        roster = {"needed": needed, "late": sorted(self._late), "unsaved": sorted(self._unsaved)}
        return self.awaited | super().state_dict() | {ROSTER: roster}

    def can_be_saved(self) -> bool:
        return self.gradients.can_be_saved()

    def await_late(self, saved: Mapping[str, Any], names: Iterable[str]) -> None:
        self.awaited = {name: saved[name] for name in names if name not in self.objects()}
        self._late.update(self.awaited)

    def catch_up(self) -> None:
        if self.awaited:
            self._add_late(self._search())

    # Objects that the program builds after the stream

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        if optimizer in self._seen:
            is_scheduled = any("initial_lr" in group for group in optimizer.param_groups)
            if is_scheduled and self._should_search("a scheduler", optimizer):
                self._add_late(self._search())
        elif any(self.parameters.key_of(p) for g in optimizer.param_groups for p in g["params"]):
            if not self.options._resumable:
                self._seen.add(optimizer)
                self._unsaved.add(self._name_of(optimizer))
            elif self._should_search("an optimizer", optimizer):
                self._add_late(self._search())
            if optimizer not in self._seen:
                self._add_late(Companions([optimizer], [], []))

    def _should_search(self, what: str, optimizer: Optimizer) -> bool:
        """True once for each name. A search is slow, and each step may build a new optimizer."""
        key = f"{what} for {self._name_of(optimizer)}"
        is_first = key not in self._searched_for
        self._searched_for.add(key)
        return is_first and self.options._resumable

    def _add_late(self, found: Companions) -> None:
        before = self.objects()
        for name in map(self._name_of, found.optimizers):
            if name in self._late:  # the program has replaced it
                self.optimizers.pop(name, None)
        self._add(found)
        for name, each in self.objects().items():
            if before.get(name) is not each:
                self._late.add(name)
                if name in self.awaited:
                    _load_late(each, self.awaited.pop(name))

    # Finding and naming

    def _search(self) -> Companions:
        groups = [
            group for each in self.optimizers.values() for group in each.optimizer.param_groups
        ]
        trained = set(map(id, [*self.parameters.by_key.values(), *groups, *self.fused.groups]))
        known = [*self._seen, *(self.options.stateful or {}).values()]
        found = find_companions(trained, known)
        found.optimizers.sort(key=self._name_of)
        return found

    def _add(self, found: Companions) -> None:
        self._seen.update(found.schedulers)
        self._add_optimizers(found.optimizers)
        named = [(self._name_of(s, s.optimizer), _Scheduler(s)) for s in found.schedulers]
        for name, each in sorted(named, key=lambda n: (n[0], digest(n[0], n[1].state_dict()))):
            self._companions[self._unique(name)] = each

    def _add_optimizers(self, optimizers: Iterable[Optimizer]) -> None:
        for optimizer in flattened(optimizers):
            if optimizer in self._seen:
                continue
            self._seen.add(optimizer)
            name = self._unique(self._name_of(optimizer))
            if is_a(optimizer, "FusedOptimizer", "CombinedOptimizer"):
                continue
            if not (is_a(optimizer, "KeyedOptimizer") and held_by(optimizer)):
                self.optimizers[name] = OptimizerState(optimizer, name, self.parameters)
            elif (keyed := KeyedState(optimizer)).keys:
                self._companions[name] = keyed

    def _add_scaler(self, found: Companions) -> None:
        if len(found.scalers) > 1 and self.options.stateful is not None:
            raise InvalidInputError(
                f"this process has {len(found.scalers)} GradScalers, which cannot be told apart "
                "after a restart; give each a name in `stateful`"
            )
        if len(found.scalers) == 1:
            self._companions[SCALER] = found.scalers[0]

    def _name_of(self, thing: Any, optimizer: Optimizer | None = None) -> str:
        """Such as "the Adam of 'top.weight'", after the first parameter that every plan has."""
        stepped = (p for group in (optimizer or thing).param_groups for p in group["params"])
        keys = (self.parameters.key_of(p) for p in stepped if not depends_on_plan(p))
        first = next(filter(None, keys), None)
        return f"the {type(thing).__name__}" + (f" of {first!r}" if first else "")

    def _unique(self, name: str) -> str:
        """The name itself or, if that is taken, the name with a number."""
        taken = self.optimizers.keys() | self._companions.keys()
        names = [name, *(f"{name} ({number})" for number in range(2, len(taken) + 2))]
        return next(each for each in names if each not in taken)

    def _trained(self) -> dict[str, torch.Tensor]:
        """The parameters that may have gradients, with those that only an optimizer knows."""
        trained = {k: p for k, p in self.parameters.by_key.items() if not depends_on_plan(p)}
        for name, each in self.optimizers.items():
            stepped = (p for group in each.optimizer.param_groups for p in group["params"])
            outside = filter(self.parameters.is_outside, stepped)
            trained |= {f"#{number} of {name}": p for number, p in enumerate(outside)}
        return trained


class _Settings:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def state_dict(self) -> dict[str, Any]:
        return {"groups": [settings_of(group) for group in self._optimizer.param_groups]}

    def load_state_dict(self, state: dict[str, Any], /) -> None:
        for group, settings in zip(self._optimizer.param_groups, state["groups"], strict=True):
            update_group(group, settings)


class _Scheduler:
    """The program builds a scheduler's functions again, so they are left out of its state."""

    def __init__(self, scheduler: LRScheduler) -> None:
        self.scheduler = scheduler

    def state_dict(self) -> dict[str, Any]:
        return {k: v for k, v in self.scheduler.state_dict().items() if not callable(v)}

    def load_state_dict(self, state: dict[str, Any], /) -> None:
        self.scheduler.load_state_dict(state)


def _load_late(built: Stateful, saved: Any) -> None:
    """Load an object that the program has built after `resume`.

    Building a scheduler has reset the learning rates, so they are set again. Settings that differ
    from an optimizer's defaults were just set by the loop, so they stay.
    """
    if isinstance(built, OptimizerState):
        built.check(saved)
        defaults = built.optimizer.defaults
        for group, settings in zip(built.optimizer.param_groups, saved["groups"], strict=False):
            now = settings_of(group)
            settings |= {
                key: now[key] for key in now.keys() & defaults if now[key] is not defaults[key]
            }
    built.load_state_dict(saved)
    if isinstance(built, _Scheduler):
        rates = built.scheduler.get_last_lr()
        for group, rate in zip(built.scheduler.optimizer.param_groups, rates, strict=True):
            update_group(group, {"lr": rate})
