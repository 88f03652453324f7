"""A model's parameters and buffers that are no tables, and their optimizer state."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ps_core.batch import RowBatch
from ps_core.errors import InvalidInputError
from ps_core.schema import Kind, TableSchema
from trainer_hooks.base.device import as_tensor
from trainer_hooks.base.options import allows_non_finite
from trainer_hooks.base.part import Binding
from trainer_hooks.capture.inventory import Inventory
from trainer_hooks.capture.optimizers import Optimized
from trainer_hooks.capture.tensor_part import ScannedPart, Tensors


class DensePart(ScannedPart):
    """A tensor of any shape, cut into rows as `TableSchema.for_tensor` describes."""

    def __init__(
        self,
        schema: TableSchema,
        binding: Binding,
        get: Callable[[], torch.Tensor],
        put: Callable[[torch.Tensor], None] = lambda tensor: None,
    ) -> None:
        """`get` may give a stand-in for a tensor that does not exist; `put` then installs it."""
        self._get, self._put = get, put
        super().__init__(schema, binding, lambda _: _as_rows(get().detach(), schema))

    def write(self, batch: RowBatch) -> None:
        tensor = self._get().detach()
        _as_rows(tensor, self.schema).assign(torch.tensor(batch.ids), batch)
        self._put(tensor)


@dataclass(frozen=True, kw_only=True)
class _Folded(Tensors):
    """Rows that no view can show, since the tensor is not contiguous or ends within a row.

    Elements are picked one by one, as reshaping would copy the whole tensor for each chunk. `rows`
    stands in for the shape, the device and the version alone.
    """

    tensor: torch.Tensor

    def select(self, rows: slice | torch.Tensor) -> list[torch.Tensor]:
        places, padding = self._places(rows)
        return [self.tensor.take(places.masked_fill_(padding, 0)).masked_fill_(padding, 0)]

    def assign(self, index: torch.Tensor, batch: RowBatch) -> None:
        places, padding = self._places(index)
        self.tensor.put_(places[~padding], as_tensor(batch.rows).to(places.device)[~padding])

    def _places(self, rows: slice | torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        (count, dim), device = self.rows.shape, self.rows.device
        if isinstance(rows, slice):
            rows = torch.arange(*rows.indices(count), device=device)
        places = rows.to(device)[:, None] * dim + torch.arange(dim, device=device)
        return places, places >= self.tensor.numel()


def _as_rows(tensor: torch.Tensor, schema: TableSchema) -> Tensors:
    if tuple(tensor.shape) != schema.shape:
        raise InvalidInputError(
            f"{schema.name!r} changed its shape from {schema.shape} to {tuple(tensor.shape)}; "
            "make it a buffer with persistent=False, or attach with dense=False"
        )
    shape = (schema.num_rows or 0, schema.dim)
    if tensor.is_contiguous() and not tensor.numel() % schema.dim:
        return Tensors(tensor.view(shape))
    return _Folded(tensor.as_strided(shape, (0, 0)), tensor=tensor)


def add_own_tensors(inventory: Inventory, module: nn.Module, prefix: str) -> None:
    """Add what `state_dict` holds of the module itself, without its children."""
    inventory.count_steps_of(module)
    for name, parameter in module._parameters.items():
        if parameter is not None:
            add_tensor(inventory, module, name, prefix + name, "parameter")
    for name, buffer in module._buffers.items():
        if buffer is not None and name not in module._non_persistent_buffers_set:
            add_tensor(inventory, module, name, prefix + name, "buffer")


def add_tensor(inventory: Inventory, module: nn.Module, name: str, key: str, kind: Kind) -> None:
    if not inventory.binding.options.dense:
        return
    tensor = getattr(module, name)
    check_plain(tensor, key, "attach with dense=False to stream the tables alone")
    schema = _schema(inventory, key, tensor, kind=kind, state_key=key)
    if inventory.replicated and inventory.binding.watch:
        return
    part = DensePart(schema, inventory.binding, lambda: getattr(module, name))
    inventory.add(part, dense=True, replica=inventory.replicated)
    if found := inventory.optimizers.find(tensor):
        optimized, _ = found
        state = optimized.probe(tensor.shape)
        add_optimizer_state(inventory, optimized, key, state, replica=inventory.replicated)


def add_optimizer_state(
    inventory: Inventory, optimized: Optimized, key: str, like: dict[str, Any], *, replica: bool
) -> None:
    """Add a table `KEY.optimizer.NAME` for each value in `like`."""

    def add(name: str, value: Any) -> None:
        is_tensor = isinstance(value, torch.Tensor)
        if not is_tensor and not isinstance(value, int | float):
            raise InvalidInputError(
                f"the optimizer keeps a {type(value).__name__} as {name!r} of {key!r}, and only "
                "tensors and numbers can be streamed; leave it out of `optimizers`"
            )
        sample = torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
        zero, shape = sample.new_zeros(()), sample.shape

        def get() -> torch.Tensor:
            value = optimized.get(name)
            if value is None:
                return zero.new_zeros(shape)
            return torch.as_tensor(value, dtype=zero.dtype)

        def put(tensor: torch.Tensor) -> None:
            optimized.set(name, tensor if is_tensor else tensor.item())

        schema = _schema(inventory, f"{key}.optimizer.{name}", sample, kind="optimizer")
        inventory.add(DensePart(schema, inventory.binding, get, put), dense=True, replica=replica)

    for name, value in like.items():
        add(name, value)
    if not inventory.binding.watch:
        inventory.after_restore.append(lambda _: optimized.forget_if_blank())


def check_plain(tensor: torch.Tensor, key: str, cure: str) -> None:
    if nn.parameter.is_lazy(tensor):
        raise InvalidInputError(
            f"{key!r} is a lazy parameter with no shape yet; run a forward pass, then attach"
        )
    if type(tensor).__name__ in ("DTensor", "ShardedTensor") or tensor.layout != torch.strided:
        raise InvalidInputError(
            f"{key!r} is a {type(tensor).__name__} with layout {tensor.layout}, which cannot be "
            f"streamed; {cure}"
        )


def _schema(inventory: Inventory, name: str, tensor: torch.Tensor, **fields: Any) -> TableSchema:
    allowed = allows_non_finite(inventory.binding.options, name)
    try:
        return TableSchema.for_tensor(
            name, tensor.shape, tensor.dtype, allow_non_finite=allowed, **fields
        )
    except InvalidInputError as error:
        raise InvalidInputError(
            f"{name!r} cannot be streamed ({error}); attach with dense=False to leave it out"
        ) from None
