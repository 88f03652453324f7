"""Which state an optimizer keeps for a parameter, and how tables read and restore it."""

import inspect
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from ps_core.errors import InvalidInputError
from trainer_hooks.base.generators import get_generators, set_generators
from trainer_hooks.capture.dtensor import is_dtensor, local

PROBE_SHAPE = (3, 5)
_CURE = "use resume(), which saves any state, or leave it out of `optimizers`"


@dataclass(frozen=True, eq=False)
class OptimizedParameter:
    """A parameter with the optimizer that steps it."""

    optimizer: Optimizer
    group: dict[str, Any]
    parameter: torch.Tensor
    _names: set[str] = field(default_factory=set)  # the names of its state, once probed
    _lasting: set[str] = field(default_factory=set)  # state to keep even if it is all zeros

    def probe(self, shape: Iterable[int]) -> dict[str, Any]:
        """The state that a parameter of this shape has after a step.

        Optimizers make their state at the first step, but a table's schema is needed before it.
        """
        kind = type(self.optimizer)
        accepted = inspect.signature(kind).parameters
        settings = {key: value for key, value in self.group.items() if key != "params"}
        dummy = local(self.parameter).new_zeros(tuple(shape)).as_subclass(torch.Tensor)
        dummy.requires_grad_()
        gradient = torch.ones_like(dummy)
        dummy.grad = gradient.to_sparse(1) if issubclass(kind, torch.optim.SparseAdam) else gradient
        generators = get_generators()  # from which an optimizer that adds noise draws
        try:
            trial = kind([dummy], **{key: settings[key] for key in settings if key in accepted})
            trial.param_groups[0].update(settings)
            self._lasting.update(trial.state.get(dummy, ()))
            trial.step()
        except Exception as error:
            raise InvalidInputError(
                f"cannot tell which state {kind.__name__} keeps, since a trial step failed with "
                f"{error!r}; {_CURE}"
            ) from error
        finally:
            set_generators(generators)
        state = {name: value for name, value in trial.state[dummy].items() if value is not None}
        self._names.update(state)
        return state

    def fitting_state(self, key: str, *, by_row: bool) -> set[str]:
        """The names of its state. Raises unless tables can hold all of it.

        `by_row`: the parameter is an embedding table, whose rows carry their own state.
        """
        shape = (*PROBE_SHAPE, *[2] * self.parameter.dim())[: self.parameter.dim()]
        state = self.probe(shape)
        for name, value in state.items():
            if not isinstance(value, torch.Tensor | int | float):
                why = f"is a {type(value).__name__}, and only tensors and numbers can be streamed"
            elif not isinstance(value, torch.Tensor) or value.shape in ((), shape):
                continue
            elif by_row and value.numel() not in (1, shape[0]):
                why = "does not belong to single rows, so it cannot travel with them"
            elif is_dtensor(self.parameter) and not by_row:
                why = "has another shape than the parameter, so no rank's share of it is known"
            else:
                continue
            raise InvalidInputError(f"the optimizer's {name!r} of {key!r} {why}; {_CURE}")
        return set(state)

    def get(self, name: str) -> Any:
        """This rank's share, or None if the optimizer has not made it yet."""
        value = self.optimizer.state.get(self.parameter, {}).get(name)
        return local(value).to_dense() if isinstance(value, torch.Tensor) else value

    def set(self, name: str, value: Any) -> None:
        if is_dtensor(self.parameter) and isinstance(value, torch.Tensor) and value.dim():
            whole = self.optimizer.state[self.parameter].get(name)
            if whole is None or local(whole).data_ptr() != value.data_ptr():
                whole = like_parameter(self.parameter, value)
            value = whole
        self.optimizer.state[self.parameter][name] = value

    def keep_expected(self) -> None:
        """`resume` enters the state that the saved run had as None. Call this before restoring."""
        state = self.optimizer.state.get(self.parameter, {})
        self._lasting.update(name for name in state if state[name] is None)

    def complete(self) -> None:
        """A rank that had no row to restore has the count of steps, and needs zeros beside it."""
        state = self.optimizer.state.get(self.parameter)
        if state and all(value is None for value in state.values()):  # as of an imported table
            del self.optimizer.state[self.parameter]
        elif state and any(state.get(name) is None for name in self._names):
            for name, value in self.probe(local(self.parameter).shape).items():
                if state.get(name) is None:
                    self.set(name, torch.zeros_like(value) if torch.is_tensor(value) else 0)

    def forget_if_blank(self) -> None:
        """State that did not exist is stored as zeros. Let the optimizer make its own again."""
        values = map(self.get, self.optimizer.state.get(self.parameter, {}))
        blank = not any(value.any() if torch.is_tensor(value) else value for value in values)
        if blank and not self._lasting:
            self.optimizer.state.pop(self.parameter, None)


def like_parameter(parameter: torch.Tensor, value: Any) -> Any:
    """Makes this rank's share of a gradient or of state a `DTensor`, if the parameter is one."""
    if not (is_dtensor(parameter) and torch.is_tensor(value)):
        return value
    if value.shape != local(parameter).shape:
        return value
    whole = torch.zeros_like(parameter, dtype=value.dtype)
    local(whole).copy_(value)
    return whole


class OptimizerIndex:
    """Finds the parameter in which a tensor lies. TorchRec's tables are views into larger ones."""

    def __init__(self, optimizers: Iterable[Optimizer], *, lenient: bool = False) -> None:
        """`lenient`: state that fits no table is saved elsewhere, and is no reason to raise."""
        self._lenient = lenient
        self._by_storage: dict[int, list[OptimizedParameter]] = {}
        self.unmatched: set[Optimizer] = set()
        """The optimizers that have parameters, none of which `find` has returned yet."""
        self.in_tables: dict[Optimizer, dict[int, set[str]]] = {}
        """The state that some rank streams, by optimizer and the `id` of the parameter."""
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    if parameter.numel():
                        self.unmatched.add(optimizer)
                        entry = OptimizedParameter(optimizer, group, parameter)
                        entry.keep_expected()
                        self._by_storage.setdefault(_storage(parameter), []).append(entry)

    def find(
        self, tensor: torch.Tensor, key: str, *, by_row: bool
    ) -> tuple[OptimizedParameter, int] | None:
        """The parameter whose state travels with `tensor`, and how many values come before it."""
        for entry in self._by_storage.get(_storage(tensor), ()) if self._by_storage else ():
            parameter, offset = entry.parameter, 0
            if parameter is not tensor:
                offset = int(tensor.storage_offset() - parameter.storage_offset())
            if 0 <= offset <= parameter.numel() - tensor.numel():
                self.unmatched.discard(entry.optimizer)
                try:
                    names = entry.fitting_state(key, by_row=by_row)
                except InvalidInputError:
                    if self._lenient:
                        continue
                    raise
                self.in_tables.setdefault(entry.optimizer, {})[id(parameter)] = names
                return entry, offset
        return None


def _storage(tensor: torch.Tensor) -> int:
    return id(tensor) if is_dtensor(tensor) else tensor.untyped_storage().data_ptr()
