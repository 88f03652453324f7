"""What optimizers and tables keep outside every `state_dict`: learning rates and the like."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol, runtime_checkable

import torch
from torch import nn
from torch.optim import Optimizer

from ps_client.sources.source import Source
from ps_core.errors import ConflictError
from trainer_hooks.capture.tbe import is_tbe
from trainer_hooks.model import discovery

_Group = dict[str, Any]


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


class Settings:
    """Those of fused modules go by table, so that they find their way under another plan."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self._model = model
        adapter = discovery.torchrec()
        self._optimizers = list(adapter.plain_optimizers(optimizers) if adapter else optimizers)

    def state_dict(self, *, rates_follow: bool) -> dict[str, Any]:
        """`rates_follow`: the fused modules are about to get the rates of their groups."""
        tables: dict[str, Any] = {}
        for names, module, group in self._fused():
            state = {"group": _without_parameters(group or {})} | _of_module(module)
            state["rate_follows"] = rates_follow and group is not None
            tables |= dict.fromkeys(names, state)
        groups = [list(map(_without_parameters, o.param_groups)) for o in self._optimizers]
        histories = {name: each.state_dict() for name, each in self._histories()}
        return {"param_groups": groups, "tables": tables, "histories": histories}

    def check(self, state: dict[str, Any]) -> None:
        saved = [len(groups) for groups in state["param_groups"]]
        mine = [len(optimizer.param_groups) for optimizer in self._optimizers]
        if saved != mine:
            raise ConflictError(
                f"the run had {len(saved)} optimizers with {saved} parameter groups, and "
                f"`optimizers` has {len(mine)} with {mine}; give the same ones in the same order, "
                "or use restore() and attach() to go on with others. Nothing was restored"
            )

    def load(self, mine: dict[str, Any], others: Iterable[dict[str, Any]], *, same: bool) -> None:
        """`others` are read for tables that have moved here. `same`: as many ranks as then."""
        for optimizer, groups in zip(self._optimizers, mine["param_groups"], strict=True):
            for group, saved in zip(optimizer.param_groups, groups, strict=True):
                _update(group, saved)
        tables, others = dict(mine["tables"]), iter(others)
        for (name, *_), module, fused in self._fused():
            while name not in tables and (other := next(others, None)):
                tables = other["tables"] | tables
            if saved := tables.get(name):
                _update({} if fused is None else fused, saved["group"])
                _load_module(module, saved)
                if saved["rate_follows"] and hasattr(module, "set_learning_rate"):
                    module.set_learning_rate(saved["group"]["lr"])
        for name, each in self._histories() if same else ():
            if name in mine["histories"]:
                each.load_state_dict(mine["histories"][name])

    def scheduled_modules(self) -> list[nn.Module]:
        return [module for _, module, group in self._fused() if group is not None]

    def _fused(self) -> Iterator[tuple[list[str], Any, _Group | None]]:
        """Each module that updates its own rows, with its tables and its optimizer's group."""
        adapter = discovery.torchrec()
        groups = adapter.fused_groups(discovery.modules_of(self._model)) if adapter else {}
        for prefix, names, module in discovery.holders_of(self._model):
            if module in groups or is_tbe(module) or isinstance(module, SSDModule):
                yield [prefix + name for name in names or [""]], module, groups.get(module)

    def _histories(self) -> Iterable[tuple[str, Any]]:
        adapter = discovery.torchrec()
        return adapter.histories(discovery.holders_of(self._model)) if adapter else ()


def _of_module(module: Any) -> dict[str, Any]:
    if isinstance(module, SSDModule):
        return {"own": module._settings()}
    # Not the group's, which a scheduler may have moved on since the optimizer last passed it here.
    return {"lr": module.get_learning_rate()} if hasattr(module, "get_learning_rate") else {}


def _load_module(module: Any, saved: dict[str, Any]) -> None:
    if isinstance(module, SSDModule) and "own" in saved:
        module._load_settings(saved["own"])
    elif "lr" in saved and _of_module(module).get("lr", saved["lr"]) != saved["lr"]:
        module.set_learning_rate(saved["lr"])


def _without_parameters(group: _Group) -> _Group:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _update(group: _Group, saved: _Group) -> None:
    for key, value in saved.items():
        if isinstance(group.get(key), torch.Tensor):  # which compiled code may hold
            group[key].copy_(torch.as_tensor(value, device="cpu"))
        else:
            group[key] = value
