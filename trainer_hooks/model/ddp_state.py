"""`DDPState`: makes DDP sum a resumed run's gradients in the same order as an unbroken run's.

DDP lays its buckets out anew after its first backward pass, or its second under `static_graph`, in
the order in which the gradients arrived. On three ranks or more, a value's place in a bucket
decides the order of its sum, and so its last bits. A resumed run would make its first steps with
the initial layout. So the order of arrival is saved, and `resume` plays those passes with zeros.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ps_core.module_names import walk
from ps_core.torch_versions import private
from trainer_hooks.base.open_step import OpenStep

_PASSES = 2


class DDPState:
    def __init__(self, model: nn.Module) -> None:
        self._buckets = {
            prefix: _Buckets(module)
            for prefix, module in walk(model)
            if isinstance(module, DistributedDataParallel)
        }

    def watch(self, open_step: OpenStep, cleanup: ExitStack) -> None:
        for buckets in self._buckets.values():
            buckets.watch(open_step, cleanup)

    def rehearse(self, state: Mapping[str, Any]) -> None:
        """A collective. It overwrites the gradients, and the other ranks' buffers."""
        for prefix, buckets in self._buckets.items():
            for order in state[prefix]["passes"] if prefix in state else ():
                buckets.rehearse(order)

    def state_dict(self) -> dict[str, Any]:
        return {
            prefix: {"passes": each.passes(), "syncs buffers": each.ddp.require_forward_param_sync}
            for prefix, each in self._buckets.items()
        }

    def load_state_dict(self, state: Mapping[str, Any], /) -> None:
        for prefix in state.keys() & self._buckets.keys():
            self._buckets[prefix].ddp.require_forward_param_sync = state[prefix]["syncs buffers"]


class _Buckets:
    """The order in which one DDP wrapper's gradients arrived in its first passes."""

    def __init__(self, ddp: Any) -> None:
        self.ddp = ddp
        lays_out_again = ddp.static_graph or not ddp.find_unused_parameters
        self._parameters, self._sparse = [], []
        if lays_out_again and ddp.process_group.size() > 2:
            self._parameters, self._sparse = private(ddp, "_build_params_for_reducer")()
        self._orders: dict[int, list[int]] = {}  # of the parameters' numbers, for each pass
        self._hooks = ExitStack()

    def watch(self, open_step: OpenStep, cleanup: ExitStack) -> None:
        def arrived(number: int, _: torch.Tensor) -> None:
            is_early = len(self._orders) < _PASSES or open_step.passes in self._orders
            if is_early and self.ddp.require_forward_param_sync:  # which is False under `no_sync`
                self._orders.setdefault(open_step.passes, []).append(number)

        if len(self._orders) < _PASSES:
            cleanup.enter_context(self._hooks)
            for number, parameter in enumerate(self._parameters):
                handle = parameter.register_post_accumulate_grad_hook(partial(arrived, number))
                self._hooks.callback(handle.remove)

    def passes(self) -> list[list[int]]:
        if len(self._orders) == _PASSES:
            self._hooks.close()
        return list(self._orders.values())

    def rehearse(self, order: list[int]) -> None:
        """One forward and backward pass of the wrapper alone, in which no module or hook runs."""
        ddp = self.ddp

        def arrive(_: torch.Tensor) -> None:
            for number in order:
                parameter = self._parameters[number]
                zeros = torch.zeros_like(parameter)
                parameter.grad = zeros.to_sparse(1) if self._sparse[number] else zeros
                private(ddp.reducer, "_autograd_hook")(number)

        if len(self._orders) < _PASSES and max(order) < len(self._parameters):
            start = self._parameters[0].new_zeros(1).requires_grad_()
            start.register_hook(arrive)
            with torch.enable_grad():
                private(ddp, "_pre_forward")(start)
                private(ddp, "_post_forward")(start + 1).backward()
            for parameter in self._parameters:
                parameter.grad = None
            self._orders[-1 - len(self._orders)] = order  # a key that no real pass has
