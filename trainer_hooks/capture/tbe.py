"""FBGEMM's table-batched embeddings (TBEs), bare or inside a TorchRec kernel."""

import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from ps_core.arrays import as_dtype
from ps_core.errors import InvalidInputError
from ps_core.schema import StateField
from trainer_hooks.base.device import Device, DirtyRows
from trainer_hooks.base.hooks import Hook, wrap
from trainer_hooks.base.part import Binding, Shard
from trainer_hooks.base.versions import check_version, private
from trainer_hooks.capture.inventory import Inventory, Target
from trainer_hooks.capture.stepped import add_table
from trainer_hooks.capture.tensor_part import TensorPart, Tensors

_OPS = "fbgemm_gpu.split_table_batched_embeddings_ops_training"


def is_tbe(module: object) -> bool:
    ops = sys.modules.get(_OPS)  # a model cannot hold one before FBGEMM is imported
    return ops is not None and isinstance(
        module,
        ops.SplitTableBatchedEmbeddingBagsCodegen | ops.DenseTableBatchedEmbeddingBagsCodegen,
    )


def is_flagged(tbe: nn.Module) -> bool:
    return bool(getattr(tbe, "enable_raw_embedding_streaming", False))


def add_bare_tbe(inventory: Inventory, tbe: Any, prefix: str) -> None:
    """Its `res_params` may name its tables, and say at which row each starts."""
    shapes = [tuple(rows.shape) for rows in tbe.split_embedding_weights()]
    given = getattr(tbe, "res_params", None)
    names = getattr(given, "table_names", None) or getattr(tbe, "table_names", None)
    names = names or [f"table_{i}" for i in range(len(shapes))]
    offsets = getattr(given, "table_offsets", None) or [0] * len(shapes)
    if not len(set(names)) == len(offsets) == len(shapes):
        raise InvalidInputError(
            f"the TBE at {prefix[:-1] or 'the top'!r} has {len(shapes)} tables, so it needs as "
            f"many distinct table_names and table_offsets, not {names} and {offsets}"
        )
    mine = {n: [at, at + count] for n, at, (count, _) in zip(names, offsets, shapes, strict=True)}
    everyone = inventory.ranks.gather(mine)
    enabled = getattr(given, "res_enabled_tables", None) or names
    if unknown := sorted(set(enabled) - set(names)):
        message = f"res_enabled_tables names {unknown}, but this TBE's tables are {names[:30]}"
        warnings.warn(message, stacklevel=2)

    def target(name: str, dim: int) -> Target:
        count = max(theirs[name][1] for theirs in everyone if name in theirs)
        replica = mine[name] in [theirs.get(name) for theirs in everyone[: inventory.ranks.rank]]
        shard = Shard(name, count, dim, range(*mine[name]), (0, dim))
        return Target(prefix + name, "", shard, replica)

    wanted = is_flagged(tbe) or not inventory.flagged_only
    targets = [
        target(name, dim) if wanted and name in enabled else None
        for name, (_, dim) in zip(names, shapes, strict=True)
    ]
    inventory.resend_after_load(tbe, add_tbe(inventory, tbe, targets))


def add_tbe(inventory: Inventory, tbe: Any, targets: Sequence[Target | None]) -> list[TensorPart]:
    """Add the tables that have a target. The TBE's backward passes count as steps either way."""
    check_version("fbgemm_gpu")
    optimizer = getattr(tbe, "optimizer", None)
    if optimizer is not None and optimizer.name != "NONE":
        return _FusedTables(tbe, inventory.binding).add(inventory, targets)
    for parameter in tbe.parameters():
        inventory.count_steps(parameter)
    parts = [
        add_table(inventory, target, partial(lambda rows: rows, rows))
        for target, rows in zip(targets, tbe.split_embedding_weights(), strict=True)
        if target and len(rows)
    ]
    return [part for part in parts if part]


class _FusedTables:
    """A TBE that updates the rows of its last forward's indices inside the backward pass."""

    def __init__(self, tbe: Any, binding: Binding) -> None:
        self._tbe, self._binding = tbe, binding
        self._weights: list[torch.Tensor] = tbe.split_embedding_weights()
        self._device = Device(torch.device(tbe.current_device))
        self._dirty: DirtyRows | None = None
        self._forwards: int = private(tbe, "step")  # which it counts where it keeps its ids
        self._has_cache = bool(private(tbe, "lxu_cache_weights").numel())
        self._cache_is_ahead = self._has_cache
        self._flushing = threading.Lock()  # taken after the clock

    def add(self, inventory: Inventory, targets: Sequence[Target | None]) -> list[TensorPart]:
        tbe, binding = self._tbe, self._binding
        if binding.watch:
            if any(target and not target.replica for target in targets):
                self._dirty = DirtyRows([len(rows) for rows in self._weights], self._device)
                starts = self._dirty.starts[private(tbe, "feature_table_map")]
                self._starts = torch.from_numpy(starts).to(self._device.device)
            binding.cleanup.callback(tbe.register_forward_hook(Hook(self._forwarded)).remove)
            if self._has_cache:
                wrap(tbe, "prefetch", self._prefetch, binding.cleanup)
        else:
            inventory.after_restore.append(self._restored)
        states = self._states() if binding.options.optimizer_state else []
        parts = []
        for table, (target, rows) in enumerate(zip(targets, self._weights, strict=True)):
            if target is None or not len(rows) or (target.replica and binding.watch):
                continue
            state = states[table] if states else {}
            fields = [
                StateField(name, as_dtype(t.dtype), t.dim() == 1) for name, t in state.items()
            ]
            part = TensorPart(
                inventory.schema(target, rows.dtype, fields),
                binding,
                partial(self._fetch, Tensors(rows, state, inventory.raw_ids.get(target.name))),
                first=target.shard.rows.start,
                column=target.shard.columns[0],
                device=self._device,
                dirty=self._dirty,
                table=table,
            )
            inventory.add(part, replica=target.replica)
            parts.append(part)
        return parts

    def _states(self) -> list[dict[str, torch.Tensor]]:
        if self._tbe.optimizer.name == "LARS_SGD":  # the one whose state FBGEMM does not name
            return [{"momentum_buffer": state} for (state,) in self._tbe.split_optimizer_states()]
        return [
            {name: values for name, values in state.items() if name != "iter"}
            for state in self._tbe.get_optimizer_state()
        ]

    def _forwarded(self, tbe: Any, _: object, output: torch.Tensor) -> None:
        forwards, self._forwards = self._forwards, tbe.step
        if forwards == tbe.step and torch.is_grad_enabled():
            raise InvalidInputError(
                "a TBE does not keep its ids inside torch.compile, so it cannot be streamed "
                "there; compile only the dense part of the model"
            )
        if output.grad_fn is None:
            return
        self._device.follow()
        # The TBE's own copies, in which its bounds check has turned bad ids into 0.
        indices, offsets = private(tbe, "_indices"), private(tbe, "_offsets")
        variable = private(tbe, "_vbe_B_offsets")
        output.grad_fn.register_prehook(lambda _: self._before_update(indices, offsets, variable))

    def _before_update(
        self, indices: torch.Tensor, offsets: torch.Tensor, variable: torch.Tensor | None
    ) -> None:
        self._binding.clock.backward(hold=self._dirty is not None)
        self._cache_is_ahead = self._has_cache
        if self._dirty is None:
            return
        if variable is None:
            bounds = offsets[:: max((len(offsets) - 1) // len(self._starts), 1)]
        else:
            bounds = offsets[variable.to(offsets.device).long()]
        if len(bounds) > len(self._starts):  # or else the batch is empty
            self._dirty.mark_features(indices, bounds, self._starts)

    def _fetch(self, tensors: Tensors, _: bool) -> Tensors:
        """With a UVM cache, the newest rows are in the cache until it is flushed."""
        if self._has_cache:
            with self._flushing:
                if self._cache_is_ahead:
                    self._wait_for_other_streams()
                    self._tbe.flush()
                    self._wait_for_other_streams()
                    self._cache_is_ahead = False
        return tensors

    def _wait_for_other_streams(self) -> None:
        if self._tbe.prefetch_pipeline:  # its prefetches replace cache lines on their own stream
            torch.cuda.synchronize(self._device.device)

    def _prefetch(self, prefetch: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        with self._binding.clock.changing():
            prefetch(*arguments, **keywords)

    def _restored(self, step: int) -> None:
        if self._has_cache:
            self._tbe.reset_cache_states()
        if self._binding.options.optimizer_state:
            self._tbe.set_optimizer_step(step)
            private(self._tbe, "iter_cpu").fill_(step)
