"""What tables that update themselves keep outside every `state_dict`: rates, counts and so on."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from trainer_hooks.capture.tbe import is_tbe
from trainer_hooks.model import discovery
from trainer_hooks.model.optimizer_state import Group, settings_of, update_group
from trainer_hooks.model.ssd_modules import is_ssd

_COUNTERS = ("iter", "iter_cpu", "max_counter")
"""A TBE's counters. They count every forward pass, those of an evaluation too."""


class FusedState:
    """The state is keyed by table name, so that it also loads under another plan."""

    def __init__(self, model: nn.Module) -> None:
        adapter = discovery.torchrec()
        groups = adapter.fused_groups(discovery.modules_of(model)) if adapter else {}
        self.groups = list(groups.values())
        self._kernels: list[tuple[list[str], Any, Group]] = [
            ([prefix + name for name in names or [""]], module, groups.get(module, {}))
            for prefix, names, module in discovery.holders_of(model)
            if module in groups or is_tbe(module) or is_ssd(module)
        ]

    def state_dict(self) -> dict[str, Any]:
        return {
            name: {"group": settings_of(group)} | _state_of(module)
            for names, module, group in self._kernels
            for name in names
        }

    def completed(
        self, mine: Mapping[str, Any], others: Iterable[Mapping[str, Any]]
    ) -> dict[str, Any]:
        """Adds the tables that have moved here from other ranks, whose state is read lazily."""
        tables, unread = dict(mine), iter(others)
        for (name, *_), _, _ in self._kernels:
            while name not in tables and (other := next(unread, None)) is not None:
                tables = {**other, **tables}
        return tables

    def load_state_dict(self, state: Mapping[str, Any], /) -> None:
        for (name, *_), module, group in self._kernels:
            if saved := state.get(name):
                update_group(group, saved["group"])
                _load_module(module, saved)


class CollisionHistories:
    """The ids that each managed-collision module has seen since its last eviction."""

    def __init__(self, model: nn.Module) -> None:
        adapter = discovery.torchrec()
        self._histories = dict(adapter.histories(discovery.holders_of(model))) if adapter else {}

    def state_dict(self) -> dict[str, Any]:
        return {name: each.state_dict() for name, each in self._histories.items()}

    def load_state_dict(self, state: Mapping[str, Any], /) -> None:
        for name in state.keys() & self._histories.keys():
            self._histories[name].load_state_dict(state[name])


def _state_of(module: Any) -> dict[str, Any]:
    state: dict[str, Any] = {"counters": {name: t.tolist() for name, t in _counters_of(module)}}
    if is_ssd(module):
        return state | {"own": module._settings()}
    if hasattr(module, "get_learning_rate"):
        # The group's rate differs if a scheduler has stepped since the optimizer passed it on.
        state["lr"] = module.get_learning_rate()
    return state


def _load_module(module: Any, saved: Mapping[str, Any]) -> None:
    if is_ssd(module) and "own" in saved:
        module._load_settings(saved["own"])
    rate = saved.get("lr")
    if rate not in (None, _state_of(module).get("lr")) and hasattr(module, "set_learning_rate"):
        module.set_learning_rate(rate)
    for name, counter in _counters_of(module):
        if name in saved.get("counters", ()):
            counter.copy_(counter.new_tensor(saved["counters"][name]))


def _counters_of(module: Any) -> Iterator[tuple[str, torch.Tensor]]:
    tbe = module._tbe if is_ssd(module) else module
    return ((name, getattr(tbe, name)) for name in _COUNTERS if is_tbe(tbe) and hasattr(tbe, name))
