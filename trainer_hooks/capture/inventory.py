"""`Inventory`: the parts found in a model, and what the code that finds them shares."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ps_core.arrays import Array
from ps_core.schema import StateField, TableSchema
from trainer_hooks.base.hooks import Hook, wrap
from trainer_hooks.base.part import Binding, Part, Region
from trainer_hooks.base.ranks import Ranks
from trainer_hooks.capture import dtensor
from trainer_hooks.capture.marked_part import accounted_for
from trainer_hooks.capture.optimizers import OptimizerIndex


@dataclass(frozen=True)
class Target:
    """Where an embedding tensor belongs on the server."""

    name: str
    state_key: str
    region: Region
    replica: bool = False
    """Another rank sends these same rows."""


@dataclass
class Inventory:
    binding: Binding
    ranks: Ranks
    optimizers: OptimizerIndex
    flagged_only: bool
    """Some table has the flag, so those that could have it and do not are left out."""
    is_stored: Callable[[str], bool] | None = None
    """In a restore, whether the source has a table of this name. It then needs no flag."""

    tables: list[Part] = field(default_factory=list)
    dense: list[Part] = field(default_factory=list)
    replicas: list[Part] = field(default_factory=list)
    """Restored here, but sent by another rank."""

    raw_ids: dict[str, torch.Tensor] = field(default_factory=dict)
    """For managed-collision tables, by name: the raw id in each of this rank's slots."""
    schema_fields: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For the same tables: what their schemas say of raw ids that are not mapped."""
    step_listeners: list[Callable[[Optimizer], None]] = field(default_factory=list)
    checks: list[Callable[[], None]] = field(default_factory=list)
    """Each raises while the parts no longer match the model. Any thread may run them."""
    bundles: list[list[str]] = field(default_factory=list)
    """Groups of tables that are restored together or not at all, the same on all ranks."""
    restore_checks: list[tuple[str, Callable[[Array], str | None]]] = field(default_factory=list)
    """Each is given the stored rows of a table, and says why this model cannot take them."""
    restored: set[str] = field(default_factory=set)
    """The tables that `restore` loads. It is empty until the restore has been planned."""
    before_restore: list[Callable[[], None]] = field(default_factory=list)
    after_restore: list[Callable[[int], None]] = field(default_factory=list)
    """Each gets the restored step."""
    _fsdp: dict[tuple[nn.Module, str], Any] = field(default_factory=dict)

    @property
    def parts(self) -> list[Part]:
        return self.tables + self.dense + self.replicas

    @property
    def replicated(self) -> bool:
        """True on all ranks but the first, which alone sends the tensors that every rank holds."""
        return self.ranks.rank > 0

    def wants(self, table: str, *, flagged: bool) -> bool:
        """Whether a table that could have the flag is taken. `table` is its full name."""
        return flagged or not self.flagged_only or bool(self.is_stored and self.is_stored(table))

    def add(self, part: Part, *, dense: bool = False, replica: bool = False) -> None:
        (self.replicas if replica else self.dense if dense else self.tables).append(part)

    def getter(self, module: nn.Module, name: str) -> Callable[[], torch.Tensor]:
        """Gives a module's parameter or buffer, which a load may replace."""
        if record := self._fsdp.get((module, name)):
            return lambda: record.sharded_param

        def get() -> torch.Tensor:
            # Not `getattr`, which gives every thread a proxy while torch.fx traces the model, as
            # TorchRec's pipelines do.
            held = module._parameters.get(name, module._buffers.get(name))
            return getattr(module, name) if held is None else held

        return get

    def share_of(self, tensor: torch.Tensor, key: str) -> dtensor.Share:
        return dtensor.Share.of(tensor, key, self.ranks.group, self.replicated)

    def note_fsdp(self, module: Any) -> None:
        """From a forward pass until its backward pass, FSDP2 puts whole copies in the modules."""
        records = dtensor.fsdp_parameters(module)
        for record in records:
            self._fsdp |= dict.fromkeys(dtensor.places_of(record), record)
            if self.binding.watch:
                self._count_steps_of_copy(record)
        if records:
            self.before_restore.append(module.reshard)

    def schema(self, target: Target, dtype: Any, state: Sequence[StateField]) -> TableSchema:
        return self.binding.schema(
            target.name,
            target.region.dim,
            dtype,
            target.region.num_rows,
            state=state,
            state_key=target.state_key,
            raw_ids=target.name in self.raw_ids,
            **self.schema_fields.get(target.name, {}),
        )

    def resend_after(self, owner: object, method: str, parts: Sequence[Part]) -> None:
        """Send these parts in full after each call of a method that overwrites them."""

        def around(call: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
            try:
                with self.binding.clock.changing(), accounted_for(self.tables):
                    return call(*arguments, **keywords)
            finally:
                self.binding.resend(parts)

        if self.binding.watch and parts:
            wrap(owner, method, around, self.binding.cleanup)

    def resend_after_load(self, module: nn.Module, parts: Sequence[Part]) -> None:
        """Send these parts in full after a load into `module`, which holds their tensors."""
        # Not a load_state_dict hook, which DistributedModelParallel runs for only some modules.
        self.resend_after(module, "_load_from_state_dict", parts)

    def count_steps_of(self, module: nn.Module) -> None:
        """`count_steps` for a module's own parameters, and for those that a load assigns to it."""
        counted = weakref.WeakValueDictionary[int, torch.Tensor]()

        def count(*_: object) -> None:
            for name, parameter in module._parameters.items():
                managed = (module, name) in self._fsdp
                if parameter is not None and id(parameter) not in counted and not managed:
                    counted[id(parameter)] = parameter
                    self.count_steps(parameter)

        if self.binding.watch and module._parameters:
            count()
            handle = module.register_load_state_dict_post_hook(Hook(count))
            self.binding.cleanup.callback(handle.remove)

    def count_steps(self, parameter: torch.Tensor, *, stepped: bool = True) -> None:
        """A pass that reaches this parameter is a step, even on a rank with no fused table."""
        clock = self.binding.clock
        trains = not nn.parameter.is_lazy(parameter) and parameter.requires_grad
        if self.binding.watch and trains and parameter.is_leaf:
            handle = parameter.register_post_accumulate_grad_hook(
                clock.await_optimizer if stepped else lambda _: clock.backward(hold=False)
            )
            self.binding.cleanup.callback(handle.remove)

    def _count_steps_of_copy(self, record: Any) -> None:
        """A backward pass reaches FSDP2's unsharded copy, which the first forward pass creates."""
        clock, counted = self.binding.clock, weakref.WeakValueDictionary[int, torch.Tensor]()

        def reached(copy: torch.Tensor) -> None:
            clock.await_optimizer(copy)  # which keeps the gradient while the ranks do not sync
            clock.await_optimizer(record.sharded_param)

        def count(make: Callable[[], None] = lambda: None) -> None:
            make()
            copy = getattr(record, "_unsharded_param", None)
            if copy is not None and copy.requires_grad and id(copy) not in counted:
                counted[id(copy)] = copy
                handle = copy.register_post_accumulate_grad_hook(reached)
                self.binding.cleanup.callback(handle.remove)

        count()
        wrap(record, "init_unsharded_param", count, self.binding.cleanup)
