"""A model's parameters and buffers that are not embedding tables, and their optimizer state."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from ps_core.batch import RowBatch
from ps_core.errors import InvalidInputError
from ps_core.schema import Kind, TableSchema
from trainer_hooks.base.device import as_tensor
from trainer_hooks.base.modules import is_a, saved_buffers
from trainer_hooks.base.options import allows_non_finite
from trainer_hooks.base.part import Binding
from trainer_hooks.capture.dtensor import Share, is_dtensor, local
from trainer_hooks.capture.inventory import Inventory
from trainer_hooks.capture.optimizers import OptimizedParameter
from trainer_hooks.capture.row_hashes import Rows
from trainer_hooks.capture.tensor_part import ScannedPart, Tensors


@dataclass(frozen=True)
class _Block:
    """Rows and columns of a table that are one run of the values that this rank holds."""

    rows: range
    columns: range
    start: int = 0


class DensePart(ScannedPart):
    """Part of a tensor of any shape, which is split into rows as `TableSchema.for_tensor` says."""

    def __init__(
        self,
        schema: TableSchema,
        binding: Binding,
        share: Share,
        block: _Block,
        get: Callable[[], torch.Tensor],
        put: Callable[[torch.Tensor], None],
    ) -> None:
        """`get` may give a stand-in for a tensor that does not exist; `put` then installs it."""
        self._shape, self._block, self._get, self._put = share.shape, block, get, put
        self._name = schema.name
        super().__init__(
            schema,
            binding,
            lambda _: self._as_rows(get()),
            first=block.rows.start,
            column=block.columns.start,
        )

    def write(self, batch: RowBatch) -> None:
        tensor = self._get()
        self._as_rows(tensor).assign(self._rows_of(batch), batch)
        self._put(tensor)

    def _as_rows(self, tensor: torch.Tensor) -> Tensors:
        tensor = local(tensor)
        if tuple(tensor.shape) != self._shape:
            raise InvalidInputError(
                f"{self._name!r} changed its shape from {self._shape} to {tuple(tensor.shape)}; "
                "make it a buffer with persistent=False, or attach with dense=False"
            )
        start, shape = self._block.start, (len(self._block.rows), len(self._block.columns))
        stop = start + math.prod(shape)
        if tensor.is_contiguous() and stop <= tensor.numel():
            return Tensors(tensor.view(-1)[start:stop].view(shape))
        return _Folded(tensor.as_strided(shape, (0, 0)), tensor=tensor, start=start)


@dataclass(frozen=True, kw_only=True)
class _Folded(Tensors):
    """Rows that no view can show, since the tensor is not contiguous or ends within a row.

    Elements are picked one by one, as reshaping would copy the whole tensor for each chunk. `rows`
    stands in for the shape, the device and the version alone.
    """

    tensor: torch.Tensor
    start: int

    def select(self, rows: Rows) -> list[torch.Tensor]:
        dim = self.rows.shape[1]
        if isinstance(rows, slice) and self.tensor.is_contiguous():
            first, stop, _ = rows.indices(len(self.rows))
            values = self.tensor.view(-1)[self.start + first * dim : self.start + stop * dim]
            if len(values) == (stop - first) * dim:  # as in all of a scan but its end
                return [values.view(-1, dim)]
        places, padding = self._places(rows)
        return [self.tensor.take(places.masked_fill_(padding, 0)).masked_fill_(padding, 0)]

    def assign(self, rows: Rows, batch: RowBatch) -> None:
        if isinstance(rows, slice) and self.tensor.is_contiguous():
            start = self.start + rows.start * self.rows.shape[1]
            values = self.tensor.view(-1)[start : start + batch.rows.size]
            flat = replace(batch, rows=batch.rows.reshape(-1)[: len(values)])
            Tensors(values).assign(slice(None), flat)
            return
        places, padding = self._places(rows)
        # Not `put_`, which torch.use_deterministic_algorithms(True) refuses.
        tensor = torch.atleast_1d(self.tensor)
        at = torch.unravel_index(places[~padding], tensor.shape)
        tensor[at] = as_tensor(batch.rows).to(places.device)[~padding]

    def _places(self, rows: Rows) -> tuple[torch.Tensor, torch.Tensor]:
        (count, dim), device = self.rows.shape, self.rows.device
        if isinstance(rows, slice):
            rows = torch.arange(*rows.indices(count), device=device)
        first_row = torch.arange(self.start, self.start + dim, device=device)
        places = rows.to(device)[:, None] * dim + first_row
        return places, places >= self.tensor.numel()


def _blocks(schema: TableSchema, share: Share) -> list[_Block]:
    """A table has the same rows however its tensor is sharded, so that any job can restore it."""
    dim, size = schema.dim, math.prod(share.global_shape)
    if not size:
        return [_Block(range(0), range(dim))]
    if not math.prod(share.shape):
        return []
    if (run := share.flat_range()) is not None:
        at, stop = run.start, run.stop + (-size % dim if run.stop == size else 0)
        blocks = []
        while at < stop:  # the end of a row, whole rows, and the start of a row
            row, column = divmod(at, dim)
            width = min(dim - column, stop - at)
            count = (stop - at) // dim if width == dim else 1
            place = range(row, row + count), range(column, column + width)
            blocks.append(_Block(*place, start=at - run.start))
            at += count * width
        return blocks
    if (columns := share.flat_range(skip=1)) is not None and dim * share.global_shape[0] == size:
        return [_Block(range(share.offset[0], share.offset[0] + share.shape[0]), columns)]
    raise InvalidInputError(
        f"{schema.name!r} cannot be streamed: this rank holds {share.shape} of "
        f"{share.global_shape}, which is no block of its rows and columns; shard it along its "
        "first dimension"
    )


def add_own_tensors(inventory: Inventory, module: nn.Module, prefix: str) -> None:
    """Add what `state_dict` holds of the module itself, without its children."""
    inventory.count_steps_of(module)
    for name, parameter in module._parameters.items():
        if parameter is not None:
            add_tensor(inventory, module, name, prefix + name, "parameter")
    for name in saved_buffers(module):
        add_tensor(inventory, module, name, prefix + name, "buffer")


def add_tensor(inventory: Inventory, module: nn.Module, name: str, key: str, kind: Kind) -> None:
    if not inventory.binding.options.dense:
        return
    get = inventory.getter(module, name)
    tensor = get()
    check_plain(tensor, key, "attach with dense=False to stream the tables alone")
    share = inventory.share_of(tensor, key)
    _add(inventory, _schema(inventory, key, tensor, kind=kind, state_key=key), share, get)
    found = inventory.optimizers.find(tensor, key, by_row=False)
    if not found or (share.replica and inventory.binding.watch):
        return
    optimized, _ = found
    if is_dtensor(tensor):
        _add_sharded_state(inventory, optimized, key, share)
    else:
        state = optimized.probe(tensor.shape)
        add_optimizer_state(inventory, optimized, key, state, replica=share.replica)


def _add(
    inventory: Inventory,
    schema: TableSchema,
    share: Share,
    get: Callable[[], torch.Tensor],
    put: Callable[[torch.Tensor], None] = lambda tensor: None,
) -> None:
    blocks = _blocks(schema, share)
    for block in () if share.replica and inventory.binding.watch else blocks:
        part = DensePart(schema, inventory.binding, share, block, get, put)
        inventory.add(part, dense=True, replica=share.replica)


def _add_sharded_state(
    inventory: Inventory, optimized: OptimizedParameter, key: str, share: Share
) -> None:
    """State in the shape of a `DTensor` is sharded like it. Numbers are the same on every rank."""
    probed, numbers = tuple(range(2, 2 + len(share.global_shape))), {}

    def add(name: str, dtype: torch.dtype) -> None:
        zero = local(optimized.parameter).new_zeros((), dtype=dtype)

        def get() -> torch.Tensor:
            value = optimized.get(name)
            return zero.new_zeros(share.shape) if value is None else value

        table = f"{key}.optimizer.{name}"
        schema = _schema(inventory, table, zero.expand(share.global_shape), kind="optimizer")
        _add(inventory, schema, share, get, lambda tensor: optimized.set(name, tensor))

    for name, value in optimized.probe(probed).items():
        if not isinstance(value, torch.Tensor) or not value.dim():
            numbers[name] = value
        else:
            add(name, value.dtype)
    add_optimizer_state(inventory, optimized, key, numbers, replica=inventory.replicated)


def add_optimizer_state(
    inventory: Inventory,
    optimized: OptimizedParameter,
    key: str,
    like: dict[str, Any],
    *,
    replica: bool,
) -> None:
    """Add a table `KEY.optimizer.NAME` for each value in `like`."""

    def add(name: str, value: Any) -> None:
        is_tensor = isinstance(value, torch.Tensor)
        sample = _state_as_tensor(value, torch.float64 if isinstance(value, float) else None)
        zero, shape = sample.new_zeros(()), tuple(sample.shape)

        def get() -> torch.Tensor:
            value = optimized.get(name)
            if value is None:
                return zero.new_zeros(shape)
            return _state_as_tensor(value, zero.dtype)

        def put(tensor: torch.Tensor) -> None:
            optimized.set(name, tensor if is_tensor else tensor.item())

        schema = _schema(inventory, f"{key}.optimizer.{name}", sample, kind="optimizer")
        _add(inventory, schema, Share(shape, (0,) * len(shape), shape, replica), get, put)

    for name, value in like.items():
        add(name, value)
    if not inventory.binding.watch:
        inventory.after_restore.append(lambda _: optimized.complete())
        inventory.after_restore.append(lambda _: optimized.forget_if_blank())


def _state_as_tensor(value: Any, dtype: torch.dtype | None) -> torch.Tensor:
    """A tensor stays on its device and a number goes to the CPU, whatever the default device."""
    return torch.as_tensor(value, dtype=dtype, device=getattr(value, "device", "cpu"))


def check_plain(tensor: torch.Tensor, key: str, cure: str) -> None:
    if nn.parameter.is_lazy(tensor):
        raise InvalidInputError(
            f"{key!r} is a lazy parameter with no shape yet; run a forward pass, then attach"
        )
    if is_a(tensor, "ShardedTensor") or tensor.layout != torch.strided:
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
