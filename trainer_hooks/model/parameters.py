"""`Parameters`: a model's parameters by their keys, and what they keep besides their values."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ps_core.module_names import walk
from trainer_hooks.base.modules import is_a
from trainer_hooks.base.open_step import OpenStep
from trainer_hooks.capture.dtensor import fsdp_parameters, local, places_of
from trainer_hooks.capture.optimizers import like_parameter


class Parameters:
    def __init__(self, model: nn.Module) -> None:
        modules = list(walk(model))
        records = (record for _, module in modules for record in fsdp_parameters(module))
        sharded = {place: each.sharded_param for each in records for place in places_of(each)}
        self.by_key: dict[str, torch.Tensor] = {
            prefix + name: sharded.get((module, name), parameter)
            for prefix, module in modules
            for name, parameter in module._parameters.items()
            if parameter is not None
        }
        self._keys = {id(parameter): key for key, parameter in reversed(self.by_key.items())}

    def key_of(self, parameter: torch.Tensor) -> str | None:
        return self._keys.get(id(parameter))

    def is_outside(self, parameter: torch.Tensor) -> bool:
        """Whether it belongs to something else, such as the loss, so no table has its value."""
        return id(parameter) not in self._keys and not depends_on_plan(parameter)


def depends_on_plan(parameter: torch.Tensor) -> bool:
    """Whether it is a rank's piece of a TorchRec table."""
    return hasattr(parameter, "_original_tensor") or is_a(parameter, "ShardedTensor")


class FrozenParameters:
    """The parameters that training has frozen or unfrozen since it began."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters.by_key
        self._initial = {key: p.requires_grad for key, p in self._parameters.items()}
        self._changed: set[str] = set()

    def state_dict(self) -> dict[str, bool]:
        now = {key: parameter.requires_grad for key, parameter in self._parameters.items()}
        self._changed |= {key for key in now if now[key] != self._initial[key]}
        return {key: now[key] for key in sorted(self._changed)}

    def load_state_dict(self, state: Mapping[str, bool], /) -> None:
        for key in state.keys() & self._parameters.keys():
            self._parameters[key].requires_grad_(state[key])
            self._changed.add(key)


class Gradients:
    """The gradients that a later step will apply, as when steps end inside accumulation.

    Of gradients that have been applied, only their presence is saved: after
    `zero_grad(set_to_none=False)`, an optimizer also steps parameters that a batch did not reach.
    """

    def __init__(self, parameters: Callable[[], Mapping[str, torch.Tensor]]) -> None:
        self._parameters = parameters
        self._open_step = OpenStep()
        self._loaded: list[torch.Tensor] = []

    def watch(self, open_step: OpenStep) -> None:
        self._open_step = open_step
        for parameter in self._loaded:
            open_step.got_gradient(parameter)
        open_step.loop_ended_step()

    def can_be_saved(self) -> bool:
        waiting = self._waiting()
        return not waiting or set(map(id, waiting)) <= set(map(id, self._parameters().values()))

    def _waiting(self) -> list[torch.Tensor]:
        return self._open_step.awaiting_optimizer(surely=True)

    def state_dict(self) -> dict[str, Any]:
        held = {key: p.grad for key, p in self._parameters().items() if p.grad is not None}
        if self._waiting():
            return {key: local(gradient) for key, gradient in held.items()}
        return {key: None for key, gradient in held.items() if not gradient.is_sparse}

    def load_state_dict(self, state: Mapping[str, Any], /) -> None:
        parameters = self._parameters()
        for key in state.keys() & parameters.keys():
            parameter = parameters[key]
            if state[key] is None:
                parameter.grad = torch.zeros_like(parameter)
            else:
                parameter.grad = like_parameter(parameter, state[key])
                self._loaded.append(parameter)
