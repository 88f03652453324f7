"""`TensorPool`, sharded or not. Its rows change in `update`, which fires no hook."""

from collections.abc import Callable
from typing import Any

import torch
from torchrec.distributed.tensor_pool import ShardedTensorPool
from torchrec.modules.tensor_pool import TensorPool

from ps_core.torch_versions import private
from trainer_hooks.base.hooks import uncompiled, wrap
from trainer_hooks.capture.inventory import Inventory
from trainer_hooks.capture.marked_part import MarkedPart, accounted_for
from trainer_hooks.capture.tensor_part import Tensors

POOLS = (TensorPool, ShardedTensorPool)


def add_pool(inventory: Inventory, pool: Any, prefix: str) -> None:
    binding, key = inventory.binding, prefix + "_pool"
    if isinstance(pool, ShardedTensorPool):
        holder, replica = private(pool, "_lookup"), False
        first = private(pool, "_rank") * private(private(pool, "_sharding"), "_block_size")
    else:
        holder, replica, first = pool, inventory.replicated, 0
    count, dim = private(holder, "_pool").shape
    schema = binding.schema(
        key, dim, holder._pool.dtype, private(pool, "_pool_size"), kind="pool", state_key=key
    )
    part = MarkedPart(schema, binding, lambda _: Tensors(holder._pool.detach()), first=first)
    if count:
        inventory.add(part, replica=replica)

    def update(method: Callable[..., None], ids: torch.Tensor, values: torch.Tensor) -> None:
        with binding.clock.changing(), accounted_for([part]):
            part.mark(ids.remainder(max(count, 1)))  # as an index, -1 is the last row
            method(ids, values)
        if pool.training:  # a job that only evaluates must not take over the server's tables
            binding.clock.after_update()

    if binding.watch:
        wrap(holder, "update", uncompiled(update, "a TensorPool"), binding.cleanup)
        for module in {pool, holder}:
            inventory.resend_after_load(module, [part])
        if holder is not pool:
            inventory.resend_after(holder, "set_state", [part])
