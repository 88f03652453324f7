"""Tables that `optimizer.step()` updates: `nn.Embedding`, `nn.EmbeddingBag` and dense TBEs."""

from collections.abc import Callable

import torch
from torch import nn
from torch.optim import SGD, Adagrad, Optimizer, SparseAdam

from ps_core.arrays import as_dtype
from ps_core.errors import InvalidInputError
from ps_core.schema import StateField
from trainer_hooks.base.part import Region
from trainer_hooks.capture.dense import add_optimizer_state, check_plain
from trainer_hooks.capture.dtensor import is_dtensor, local
from trainer_hooks.capture.inventory import Inventory, Target
from trainer_hooks.capture.optimizers import PROBE_SHAPE, OptimizedParameter
from trainer_hooks.capture.tensor_part import ScannedPart, TensorPart, Tensors


class _SparsePart(ScannedPart):
    """Spares a table with sparse gradients the scan, while its optimizer moves only their rows.

    A flush or a snapshot scans all the same, for changes made by other means. Without `check_rows`
    it does so only if torch has counted more writes to the table than there were steps.
    """

    _only_gradient_rows = False
    _steps = 0
    _other_writes: tuple[int, object] = (-1, None)  # a flush's number, and the writes by then

    def stepped(self, optimizer: Optimizer, weight: torch.Tensor) -> None:
        for group in optimizer.param_groups:
            if weight.grad is not None and any(weight is p for p in group["params"]):
                self._only_gradient_rows = weight.grad.is_sparse and (
                    type(optimizer) in (SparseAdam, Adagrad)
                    or (type(optimizer) is SGD and not (group["momentum"] or group["weight_decay"]))
                )
                if self._only_gradient_rows:
                    self.mark(weight.grad._indices()[0])
                    self._steps += 1

    def _scan_trigger(self) -> object:
        if not self._only_gradient_rows:
            return super()._scan_trigger()
        rows, flushes = self._fetch(False).rows, self._clock.flushes
        if self._binding.options.check_rows:
            return flushes
        if self._other_writes[0] != flushes:  # only then is no step under way
            self._other_writes = flushes, (rows.data_ptr(), rows._version - self._steps)
        return self._other_writes[1]


def add_embedding(inventory: Inventory, module: nn.Module, prefix: str) -> None:
    key, name = prefix + "weight", prefix.removesuffix(".") or "weight"
    weight = inventory.getter(module, "weight")
    check_plain(weight(), key, "shard it with TorchRec instead")
    inventory.count_steps_of(module)
    share = inventory.share_of(weight(), key)
    rows, columns = (range(at, at + n) for at, n in zip(share.offset, share.shape, strict=True))
    region = Region(
        name, share.global_shape[0], share.global_shape[1], rows, (columns.start, columns.stop)
    )

    def checked() -> torch.Tensor:
        tensor = weight()
        if tensor.shape != share.global_shape:
            raise InvalidInputError(
                f"{name!r} changed its shape from {share.global_shape} to {tuple(tensor.shape)}; "
                "close the stream before resizing a table, and attach again afterwards"
            )
        return tensor

    sparse = bool(module.sparse) and not is_dtensor(weight())
    part = add_table(inventory, Target(name, key, region, share.replica), checked, sparse=sparse)
    if isinstance(part, _SparsePart):
        inventory.step_listeners.append(lambda optimizer: part.stepped(optimizer, weight()))
    inventory.resend_after_load(module, [part] if part else [])


def add_table(
    inventory: Inventory,
    target: Target,
    weight: Callable[[], torch.Tensor],
    *,
    sparse: bool = False,
) -> TensorPart | None:
    """Add a table with the state that a given optimizer keeps for its rows."""
    binding, region, held = inventory.binding, target.region, local(weight())
    found = inventory.optimizers.find(weight(), target.name, by_row=True)
    if target.replica and binding.watch:
        return None
    state = _RowState(*found, held.shape) if found else None
    schema = inventory.schema(target, held.dtype, state.fields if state else ())
    raw_ids = inventory.raw_ids.get(target.name)

    def fetch(writing: bool) -> Tensors:
        return Tensors(local(weight()), state.fetch(writing) if state else {}, raw_ids)

    part = None
    if held.numel() or not region.num_rows:  # a mesh may have more ranks than the table has rows
        kind = _SparsePart if sparse else ScannedPart
        part = kind(schema, binding, fetch, first=region.rows.start, column=region.columns[0])
        inventory.add(part, replica=target.replica)
    # One rank speaks for all about state that belongs to no row, such as Adam's step count.
    replica = target.replica or not part or bool(region.rows.start or region.columns[0])
    if state and not (replica and binding.watch):
        key = target.state_key or target.name
        add_optimizer_state(inventory, state.optimized, key, state.scalars, replica=replica)
    return part


class _RowState:
    """A table's share of the state of the parameter in which it lies."""

    def __init__(self, optimized: OptimizedParameter, offset: int, shape: torch.Size) -> None:
        self.optimized = optimized
        self.fields: list[StateField] = []
        self.scalars: dict[str, object] = {}
        self._offset, (self._count, self._dim) = offset, shape
        self._samples: dict[str, torch.Tensor] = {}
        probed = PROBE_SHAPE[: optimized.parameter.dim()]
        for name, value in optimized.probe(probed).items():
            if not isinstance(value, torch.Tensor) or value.numel() == 1:
                self.scalars[name] = value
            else:
                self.fields.append(StateField(name, as_dtype(value.dtype), value.shape != probed))
                self._samples[name] = value

    def fetch(self, writing: bool) -> dict[str, torch.Tensor]:
        return {field.name: self._fetch(field, writing) for field in self.fields}

    def _fetch(self, field: StateField, writing: bool) -> torch.Tensor:
        sample, whole = self._samples[field.name], self.optimized.get(field.name)
        shape = field.shape(self._count, self._dim)
        if whole is None:
            if not writing:
                return sample.new_zeros(()).expand(shape)
            size = local(self.optimized.parameter).shape
            whole = sample.new_zeros((size[0], *sample.shape[1:]) if field.per_row else size)
        if writing:
            self.optimized.set(field.name, whole)
            whole = self.optimized.get(field.name)  # a `DTensor` takes a copy
        start = self._offset // self._dim if field.per_row else self._offset
        values: torch.Tensor = whole.detach().as_subclass(torch.Tensor).view(-1)
        return values[start : start + torch.Size(shape).numel()].view(shape)
