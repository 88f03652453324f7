"""Tables that `optimizer.step()` updates: `nn.Embedding`, `nn.EmbeddingBag` and dense TBEs."""

from collections.abc import Callable

import torch
from torch import nn
from torch.optim import SGD, Adagrad, Optimizer, SparseAdam

from ps_core.arrays import as_dtype
from ps_core.errors import InvalidInputError
from ps_core.schema import StateField, TableSchema
from trainer_hooks.base.device import DirtyRows
from trainer_hooks.base.part import Binding, Shard
from trainer_hooks.capture.dense import add_optimizer_state, check_plain
from trainer_hooks.capture.inventory import Inventory, Target
from trainer_hooks.capture.optimizers import Optimized
from trainer_hooks.capture.tensor_part import ScannedPart, TensorPart, Tensors

_PROBE_SHAPE = (3, 5)


class _SparsePart(ScannedPart):
    """Spares a table with sparse gradients the scan, while its optimizer moves only their rows.

    A flush scans all the same, for changes made by other means.
    """

    def __init__(
        self, schema: TableSchema, binding: Binding, fetch: Callable[[bool], Tensors]
    ) -> None:
        super().__init__(schema, binding, fetch)
        self._stepped = DirtyRows([(self.id_range.last + 1) * binding.watch], self._device)
        self._only_gradient_rows = False
        self._flushes = self._clock.flushes

    def stepped(self, optimizer: Optimizer, weight: torch.Tensor) -> None:
        for group in optimizer.param_groups:
            if weight.grad is not None and any(weight is p for p in group["params"]):
                self._only_gradient_rows = weight.grad.is_sparse and (
                    type(optimizer) in (SparseAdam, Adagrad)
                    or (type(optimizer) is SGD and not (group["momentum"] or group["weight_decay"]))
                )
                if self._only_gradient_rows:
                    self._stepped.mark(weight.grad._indices()[0])

    def _look(self) -> None:
        rows = self._stepped.take()
        if not self._only_gradient_rows or self._flushes != self._clock.flushes:
            self._flushes = self._clock.flushes
            super()._look()
            return
        for at in range(0, len(rows), self._chunk):
            with self._device.in_order():
                index = self._device.upload(rows[at : at + self._chunk])
                with self._clock.reading():
                    self._gather(self._fetch(False), index)


def add_embedding(
    inventory: Inventory, module: nn.Embedding | nn.EmbeddingBag, prefix: str
) -> None:
    key = prefix + "weight"
    check_plain(module.weight, key, "shard it with TorchRec instead")
    inventory.count_steps_of(module)
    name = prefix.removesuffix(".") or "weight"
    count, dim = module.weight.shape
    shard = Shard(name, count, dim, range(count), (0, dim))
    target = Target(name, key, shard, inventory.replicated)

    def rows() -> torch.Tensor:
        if module.weight.shape != (count, dim):
            raise InvalidInputError(
                f"{name!r} changed its shape from {(count, dim)} to {tuple(module.weight.shape)}; "
                "close the stream before resizing a table, and attach again afterwards"
            )
        return module.weight.detach()

    part = add_table(inventory, target, rows, sparse=module.sparse)
    if isinstance(part, _SparsePart):
        inventory.step_listeners.append(lambda optimizer: part.stepped(optimizer, module.weight))
    inventory.resend_after_load(module, [part] if part else [])


def add_table(
    inventory: Inventory, target: Target, rows: Callable[[], torch.Tensor], *, sparse: bool = False
) -> TensorPart | None:
    """Add a table with the state that a given optimizer keeps for its rows."""
    binding, shard = inventory.binding, target.shard
    if target.replica and binding.watch:
        return None
    found = inventory.optimizers.find(rows())
    state = _RowState(*found, target, rows().shape) if found else None
    schema = inventory.schema(target, rows().dtype, state.fields if state else ())
    raw_ids = inventory.raw_ids.get(target.name)

    def fetch(writing: bool) -> Tensors:
        return Tensors(rows(), state.fetch(writing) if state else {}, raw_ids)

    part = (
        _SparsePart(schema, binding, fetch)
        if sparse
        else ScannedPart(schema, binding, fetch, first=shard.rows.start, column=shard.columns[0])
    )
    inventory.add(part, replica=target.replica)
    # One shard speaks for all about state that belongs to no row, such as Adam's step count.
    replica = target.replica or bool(shard.rows.start or shard.columns[0])
    if state and not (replica and binding.watch):
        key = target.state_key or target.name
        add_optimizer_state(inventory, state.optimized, key, state.scalars, replica=replica)
    return part


class _RowState:
    """A table's share of the state of the parameter in which it lies."""

    def __init__(
        self, optimized: Optimized, offset: int, target: Target, shape: torch.Size
    ) -> None:
        self.optimized = optimized
        self.fields: list[StateField] = []
        self.scalars: dict[str, object] = {}
        self._offset, (self._count, self._dim) = offset, shape
        self._samples: dict[str, torch.Tensor] = {}
        probed = _PROBE_SHAPE[: optimized.parameter.dim()]
        for name, value in optimized.probe(probed).items():
            if not isinstance(value, torch.Tensor) or value.numel() == 1:
                self.scalars[name] = value
            elif value.shape == probed or value.numel() == probed[0]:
                self.fields.append(StateField(name, as_dtype(value.dtype), value.shape != probed))
                self._samples[name] = value
            else:
                raise InvalidInputError(
                    f"the optimizer's {name!r} does not belong to single rows of "
                    f"{target.name!r}, so it cannot travel with them; leave it out of `optimizers`"
                )

    def fetch(self, writing: bool) -> dict[str, torch.Tensor]:
        return {field.name: self._fetch(field, writing) for field in self.fields}

    def _fetch(self, field: StateField, writing: bool) -> torch.Tensor:
        sample, whole = self._samples[field.name], self.optimized.get(field.name)
        shape = field.shape(self._count, self._dim)
        if whole is None:
            if not writing:
                return sample.new_zeros(()).expand(shape)
            size = self.optimized.parameter.shape
            whole = sample.new_zeros((size[0], *sample.shape[1:]) if field.per_row else size)
        if writing:
            self.optimized.set(field.name, whole)
        start = self._offset // self._dim if field.per_row else self._offset
        values: torch.Tensor = whole.detach().as_subclass(torch.Tensor).view(-1)
        return values[start : start + torch.Size(shape).numel()].view(shape)
