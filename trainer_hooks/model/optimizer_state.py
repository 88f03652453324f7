"""All that an optimizer keeps outside the model's tables.

Most of its state travels with the parameters, in tables that any sharding can load. The rest is
saved with the trainer's state: its groups, parameters outside the model, state that does not fit a
table or began after the stream did, and whatever its own `state_dict` adds.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch.optim import Optimizer

from ps_core.errors import ConflictError
from trainer_hooks.base.modules import is_a
from trainer_hooks.capture.dtensor import is_dtensor, local
from trainer_hooks.capture.optimizer_wrappers import held_by
from trainer_hooks.capture.optimizers import like_parameter
from trainer_hooks.model.parameters import Parameters

Group = dict[str, Any]


@dataclass(eq=False)
class OptimizerState:
    """Loading changes the optimizer's dictionaries in place, since wrappers share them."""

    optimizer: Optimizer
    name: str
    parameters: Parameters
    in_tables: Mapping[int, Collection[str]] = field(default_factory=dict)
    """By the `id` of a parameter, the names of its state that the stream's tables hold."""

    def state_dict(self) -> dict[str, Any]:
        optimizer, labels = self.optimizer, self._labels()
        groups = [
            settings_of(group) | {"params": [labels[id(p)] for p in group["params"]]}
            for group in optimizer.param_groups
        ]
        saved = {"groups": groups, "extras": self._extras()}
        if self._has_own_state:
            saved["parameters"] = {labels[id(p)]: self._state_of(p) for p in self._stepped()}
            others = optimizer.state.items()
            saved["state"] = {key: value for key, value in others if not torch.is_tensor(key)}
        return saved

    def _state_of(self, parameter: torch.Tensor) -> dict[str, Any]:
        state, names = self.optimizer.state.get(parameter, {}), self.in_tables.get(id(parameter))
        tabled = [name for name in sorted(names or ()) if _fits_table(state.get(name))]
        saved: dict[str, Any] = {"in tables": None if names is None else tabled}
        if rest := {name: _local(state[name]) for name in state if name not in tabled}:
            saved |= {"state": rest, "shape": list(local(parameter).shape)}
        if self.parameters.is_outside(parameter):
            saved |= {"value": local(parameter), "shape": list(local(parameter).shape)}
        return saved

    def _extras(self) -> dict[str, Any]:
        """What an optimizer's own `state_dict` method or hooks add to torch's."""
        optimizer = self.optimizer
        stock = type(optimizer).state_dict.__module__.startswith(
            ("torch.", "torchrec.", "accelerate.")
        )
        if stock and not getattr(optimizer, "_optimizer_state_dict_post_hooks", None):
            return {}
        state = optimizer.state_dict()
        return {key: state[key] for key in state if key not in ("state", "param_groups")}

    def check(self, saved: Mapping[str, Any]) -> None:
        """Raise unless `load_state_dict` can make this optimizer the saved one."""
        mine, theirs = self.optimizer.param_groups, saved["groups"]
        added = [label for group in theirs[len(mine) :] for label in group.get("params", [""])]
        if len(mine) > len(theirs) or not all(map(self.parameters.by_key.__contains__, added)):
            raise ConflictError(
                f"{self.name} had {len(theirs)} parameter groups in the saved run, and has "
                f"{len(mine)}; build it with the same groups, or use restore() and attach() to go "
                "on with others. Nothing was restored"
            )
        records, labels = saved.get("parameters", {}), self._labels()
        for parameter in self._stepped():
            shape, label = list(local(parameter).shape), labels[id(parameter)]
            if (was := records.get(label, {}).get("shape", shape)) != shape:
                raise ConflictError(
                    f"parameter {label!r} of {self.name} had the shape {was} on this rank, and has "
                    f"{shape}; resume under the same ranks and plan. Nothing was restored"
                )

    def stand_in(self, saved: Mapping[str, Any]) -> Optimizer:
        """An optimizer for `restore` to fill, with only the parameters whose state is in tables.

        State that the saved run had is entered as None, so that it is kept even if it is all zeros.
        """
        optimizer, records, labels = self.optimizer, saved.get("parameters", {}), self._labels()
        stand_in = object.__new__(type(optimizer))
        vars(stand_in).update(vars(optimizer), param_groups=[], state=defaultdict(dict))
        for group in [*optimizer.param_groups, *self._added_groups(saved)]:
            stand_in.param_groups.append(group | {"params": []})
            for parameter in group["params"]:
                held = optimizer.state.get(parameter, {})
                label = labels.get(id(parameter), self.parameters.key_of(parameter))
                if (names := records.get(label, {}).get("in tables", list(held))) is not None:
                    stand_in.param_groups[-1]["params"].append(parameter)
                    stand_in.state[parameter] = {name: held.get(name) for name in names}
        for group, settings in zip(stand_in.param_groups, saved["groups"], strict=False):
            group |= settings_of(settings)  # on which the names of its state may depend
        return stand_in

    def _added_groups(self, saved: Mapping[str, Any]) -> list[Group]:
        """The parameter groups that the saved run added as it trained."""
        return [
            group | {"params": [self.parameters.by_key[key] for key in group["params"]]}
            for group in saved["groups"][len(self.optimizer.param_groups) :]
        ]

    def adopt(self, stand_in: Optimizer) -> None:
        """Take the state that `restore` has put in the stand-in."""
        for parameter in (p for group in stand_in.param_groups for p in group["params"]):
            if state := stand_in.state.get(parameter):
                self.optimizer.state[parameter] = state
            else:
                self.optimizer.state.pop(parameter, None)

    def load_state_dict(self, saved: Mapping[str, Any], /) -> None:
        optimizer = self.optimizer
        for group in self._added_groups(saved):
            optimizer.add_param_group(group)
        for group, settings in zip(optimizer.param_groups, saved["groups"], strict=True):
            update_group(group, settings_of(settings))
        records, labels = saved.get("parameters", {}), self._labels()
        for parameter in self._stepped():
            if record := records.get(labels[id(parameter)]):
                self._load(parameter, record)
        optimizer.state.update(saved.get("state", {}))
        if saved.get("extras"):
            self._load_extras(saved["extras"])

    def _load(self, parameter: torch.Tensor, saved: Mapping[str, Any]) -> None:
        if "value" in saved:
            local(parameter).copy_(saved["value"])
        held = self.optimizer.state.pop(parameter, {})
        state = {name: held[name] for name in saved["in tables"] or () if name in held}
        state |= {name: like_parameter(parameter, v) for name, v in saved.get("state", {}).items()}
        if state:
            self.optimizer.state[parameter] = state

    def _load_extras(self, extras: Mapping[str, Any]) -> None:
        """torch's load replaces the dictionaries and casts the state, so both are put back."""
        optimizer = self.optimizer
        kept = [(each, each.state, each.param_groups) for each in held_by(optimizer) or [optimizer]]
        optimizer.load_state_dict(optimizer.state_dict() | dict(extras))
        for each, state, groups in kept:
            each.state, each.param_groups = state, groups

    @property
    def _has_own_state(self) -> bool:
        return not any(inner.state is self.optimizer.state for inner in held_by(self.optimizer))

    def _stepped(self) -> Iterator[torch.Tensor]:
        stepped = (p for group in self.optimizer.param_groups for p in group["params"])
        return (p for p in stepped if not is_a(p, "ShardedTensor"))

    def _labels(self) -> dict[int, str]:
        """By `id`, each parameter's key in the model, or else its number among the others."""
        numbers, groups = count(), self.optimizer.param_groups
        return {
            id(p): self.parameters.key_of(p) or f"#{next(numbers)}"
            for group in groups
            for p in group["params"]
        }


class KeyedState:
    """TorchRec's wrappers keep their counts in tensors that pass for parameters of no group."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
        plain = (torch.Tensor, torch.nn.Parameter)
        self.keys = [
            key for key, p in optimizer.params.items() if type(p) in plain and id(p) not in stepped
        ]

    def state_dict(self) -> dict[str, Any]:
        tensors, state = self._optimizer.params, self._optimizer.state
        return {key: (tensors[key].detach(), state.get(tensors[key])) for key in self.keys}

    def load_state_dict(self, saved: Mapping[str, Any], /) -> None:
        for key in saved.keys() & self.keys:
            tensor, (value, state) = self._optimizer.params[key], saved[key]
            tensor.detach().copy_(value)
            if state is not None:
                self._optimizer.state[tensor] = state


def settings_of(group: Mapping[str, Any]) -> Group:
    return {key: group[key] for key in sorted(group) if key not in ("params", "param_names")}


def update_group(group: Group, saved: Mapping[str, Any]) -> None:
    for key, value in saved.items():
        if isinstance(group.get(key), torch.Tensor):  # which compiled code may hold
            group[key].copy_(torch.as_tensor(value, device=group[key].device))
        else:
            group[key] = value


def _fits_table(value: object) -> bool:
    """False of a sparse tensor, which a table would make dense, and so sum in another order."""
    return value is not None and not (isinstance(value, torch.Tensor) and value.is_sparse)


def _local(value: Any) -> Any:
    return local(value) if is_dtensor(value) else value
