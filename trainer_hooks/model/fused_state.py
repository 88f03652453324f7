"""What tables that update themselves keep outside every `state_dict`: rates, counts and so on."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol, runtime_checkable

import torch
from torch import nn

from ps_client.sources.source import Source
from ps_core.torch_versions import private
from trainer_hooks.capture.tbe import is_tbe
from trainer_hooks.model import discovery
from trainer_hooks.model.optimizer_state import Group, settings_of, update_group

_COUNTERS = ("iter", "iter_cpu", "max_counter")
"""A TBE's. Each forward pass counts, those of an evaluation too."""


@runtime_checkable
class SSDModule(Protocol):
    """`SSDEmbeddingBags`, which this module cannot name without importing FBGEMM."""

    def _settings(self) -> dict[str, Any]: ...

    def _load_settings(self, settings: dict[str, Any]) -> None: ...

    def _load_ages(self, prefix: str, source: Source) -> None: ...

    def _reset_if_crashed(self) -> None: ...


def ssd_modules_of(model: nn.Module) -> list[tuple[str, SSDModule]]:
    holders = discovery.holders_of(model)
    return [(prefix, each) for prefix, _, each in holders if isinstance(each, SSDModule)]


class FusedState:
    """It goes by table, so that it finds its way under another plan."""

    def __init__(self, model: nn.Module) -> None:
        adapter = discovery.torchrec()
        groups = adapter.fused_groups(discovery.modules_of(model)) if adapter else {}
        self.groups = list(groups.values())
        self._kernels: list[tuple[list[str], Any, Group]] = [
            ([prefix + name for name in names or [""]], module, groups.get(module, {}))
            for prefix, names, module in discovery.holders_of(model)
            if module in groups or is_tbe(module) or isinstance(module, SSDModule)
        ]

    def state_dict(self) -> dict[str, Any]:
        return {
            name: {"group": settings_of(group)} | _of_module(module)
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
    """Those of the model's managed-collision modules."""

    def __init__(self, model: nn.Module) -> None:
        adapter = discovery.torchrec()
        self._histories = dict(adapter.histories(discovery.holders_of(model))) if adapter else {}

    def state_dict(self) -> dict[str, Any]:
        return {name: each.state_dict() for name, each in self._histories.items()}

    def load_state_dict(self, state: Mapping[str, Any], /) -> None:
        for name in state.keys() & self._histories.keys():
            self._histories[name].load_state_dict(state[name])


def _of_module(module: Any) -> dict[str, Any]:
    state: dict[str, Any] = {"counters": {name: t.tolist() for name, t in _counters_of(module)}}
    if isinstance(module, SSDModule):
        return state | {"own": module._settings()}
    # Not the group's, which a scheduler may have moved on since the optimizer last passed it here.
    return state | (
        {"lr": module.get_learning_rate()} if hasattr(module, "get_learning_rate") else {}
    )


def _load_module(module: Any, saved: Mapping[str, Any]) -> None:
    if isinstance(module, SSDModule) and "own" in saved:
        module._load_settings(saved["own"])
    rate = saved.get("lr")
    if (
        rate is not None
        and hasattr(module, "set_learning_rate")
        and _of_module(module).get("lr") != rate
    ):
        module.set_learning_rate(rate)
    for name, counter in _counters_of(module):
        if name in saved.get("counters", ()):
            counter.copy_(counter.new_tensor(saved["counters"][name]))


def _counters_of(module: Any) -> Iterator[tuple[str, torch.Tensor]]:
    tbe = private(module, "_tbe") if isinstance(module, SSDModule) else module
    return ((name, getattr(tbe, name)) for name in _COUNTERS if is_tbe(tbe) and hasattr(tbe, name))
