"""FBGEMM's table-batched embeddings (TBEs), bare or inside a TorchRec kernel."""

import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from ps_core.arrays import as_dtype
from ps_core.errors import InvalidInputError
from ps_core.schema import StateField
from ps_core.torch_versions import check_version, private
from trainer_hooks.base.device import has_graphs, refuse_graph_capture
from trainer_hooks.base.hooks import uncompiled, wrap
from trainer_hooks.base.part import Binding, Region
from trainer_hooks.capture import uvm_cache
from trainer_hooks.capture.dirty_rows import DirtyRows
from trainer_hooks.capture.inventory import Inventory, Target
from trainer_hooks.capture.marked_part import MarkedPart
from trainer_hooks.capture.stepped import add_table
from trainer_hooks.capture.tensor_part import TensorPart, Tensors

_OPS = "fbgemm_gpu.split_table_batched_embeddings_ops_training"
_WAS_FLAGGED = "_trainer_hooks_flag"
_KINDS = ("weights", "momentum1", "momentum2", "prev_iter", "row_counter")
"""The name prefixes of the tensors that hold a fused TBE's rows and optimizer state."""


def is_tbe(module: object) -> bool:
    ops = sys.modules.get(_OPS)  # a model cannot hold one before FBGEMM is imported
    return ops is not None and isinstance(
        module,
        ops.SplitTableBatchedEmbeddingBagsCodegen | ops.DenseTableBatchedEmbeddingBagsCodegen,
    )


def is_flagged(tbe: nn.Module) -> bool:
    return bool(getattr(tbe, "enable_raw_embedding_streaming", False)) or hasattr(tbe, _WAS_FLAGGED)


def bare_table_names(tbe: Any) -> list[str]:
    given = getattr(getattr(tbe, "res_params", None), "table_names", None)
    names = given or getattr(tbe, "table_names", None)
    return names or [f"table_{i}" for i in range(len(tbe.embedding_specs))]


def add_bare_tbe(inventory: Inventory, tbe: Any, prefix: str) -> None:
    """Its `res_params` may name its tables, and say at which row each starts."""
    shapes = [tuple(rows.shape) for rows in tbe.split_embedding_weights()]
    given = getattr(tbe, "res_params", None)
    names = bare_table_names(tbe)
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
        region = Region(name, count, dim, range(*mine[name]), (0, dim))
        return Target(prefix + name, "", region, replica)

    flagged = enabled if is_flagged(tbe) else ()
    targets = [
        target(name, dim) if inventory.wants(prefix + name, flagged=name in flagged) else None
        for name, (_, dim) in zip(names, shapes, strict=True)
    ]
    inventory.resend_after_load(tbe, add_tbe(inventory, tbe, targets))


def add_tbe(inventory: Inventory, tbe: Any, targets: Sequence[Target | None]) -> list[TensorPart]:
    """Add the tables that have a target. The TBE's backward passes count as steps either way."""
    check_version("fbgemm_gpu")
    _turn_off_upstream(tbe)
    if any(targets):
        _watch_storage(inventory, tbe, next(filter(None, targets)).name)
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
        self._dirty: DirtyRows | None = None
        self._parts: list[MarkedPart] = []

    def add(self, inventory: Inventory, targets: Sequence[Target | None]) -> list[TensorPart]:
        tbe, binding = self._tbe, self._binding
        if binding.watch and any(target and not target.replica for target in targets):
            device = self._weights[0].device  # the TBE's own has no index
            self._dirty = DirtyRows.on(device, [len(rows) for rows in self._weights], binding.clock)
            starts = self._dirty.starts[private(tbe, "feature_table_map")]
            self._starts = torch.from_numpy(starts).to(device)
        states = self._states() if binding.options.optimizer_state else []
        cached = uvm_cache.first_cache_indices(tbe)
        for table, (target, rows) in enumerate(zip(targets, self._weights, strict=True)):
            if target is None or not len(rows) or (target.replica and binding.watch):
                continue
            state, raw_ids = states[table] if states else {}, inventory.raw_ids.get(target.name)
            managed = tbe.embedding_specs[table][2].name.startswith("MANAGED")
            tensors = Tensors(rows, state, raw_ids, managed)
            if table in cached and binding.watch:
                uvm_cache.check_precision(tbe, target.name, rows.dtype)
                tensors = uvm_cache.CachedTensors(
                    rows, state, raw_ids, managed, tbe=tbe, first_cache_index=cached[table]
                )
            self._add_table(inventory, target, table, tensors)
        if binding.watch:
            self._watch(bool(cached))
        else:
            inventory.before_restore.append(tbe.flush)  # for the tables that are not restored
            inventory.after_restore.append(lambda step: self._restored(step, inventory.restored))
        return list(self._parts)

    def _add_table(
        self, inventory: Inventory, target: Target, table: int, tensors: Tensors
    ) -> None:
        fields = [StateField(n, as_dtype(t.dtype), t.dim() == 1) for n, t in tensors.state.items()]
        part = MarkedPart(
            inventory.schema(target, tensors.rows.dtype, fields),
            self._binding,
            lambda _: tensors,
            first=target.region.rows.start,
            column=target.region.columns[0],
            dirty=self._dirty,
            table=table,
        )
        inventory.add(part, replica=target.replica)
        self._parts.append(part)

    def _states(self) -> list[dict[str, torch.Tensor]]:
        if self._tbe.optimizer.name == "LARS_SGD":  # the one whose state FBGEMM does not name
            return [{"momentum_buffer": state} for (state,) in self._tbe.split_optimizer_states()]
        return [
            {name: values for name, values in state.items() if name != "iter"}
            for state in self._tbe.get_optimizer_state()
        ]

    def _watch(self, has_cache: bool) -> None:
        tbe = self._tbe
        # Compiled, a TBE does not keep its ids.
        methods = {"forward": uncompiled(self._forward, "an FBGEMM TBE")}
        if self._parts:
            methods |= {"ema_inplace": self._average, "ensemble_and_swap": self._average}
            methods |= {"reset_embedding_weight_momentum": self._reset_rows}
        if self._parts and has_cache:
            methods |= {"_prefetch": self._move_rows, "reset_cache_states": self._drop_cache}
        for name, around in methods.items():
            wrap(tbe, name, around, self._binding.cleanup)
        if private(tbe, "step") and self._weights[0].is_cuda and has_graphs():
            for part in self._parts:  # one of those graphs may train this TBE
                part.distrust_marks()

    def _forward(self, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if torch.is_grad_enabled():
            refuse_graph_capture()
        output = forward(*arguments, **keywords)
        if output.grad_fn is not None:
            # The TBE's own copies, in which its bounds check has turned bad ids into 0.
            ids = [private(self._tbe, name) for name in ("_indices", "_offsets", "_vbe_B_offsets")]
            output.grad_fn.register_prehook(lambda _: self._before_update(*ids))
        return output

    def _before_update(
        self, indices: torch.Tensor, offsets: torch.Tensor, variable: torch.Tensor | None
    ) -> None:
        self._binding.clock.backward(hold=self._dirty is not None)
        if self._dirty is None:
            return
        if variable is None:
            bounds = offsets[:: max((len(offsets) - 1) // len(self._starts), 1)]
        else:
            bounds = offsets[variable.to(offsets.device).long()]
        if len(bounds) > len(self._starts):  # or else the batch is empty
            self._dirty.mark_features(indices, bounds, self._starts)

    def _average(self, method: Callable[..., None], mode: dict[str, float]) -> None:
        """Two optimizers call this in each forward, and every so often it rewrites all rows."""
        iteration = int(private(self._tbe, "iter_cpu"))
        periods = [int(mode[name]) for name in ("step_ema", "step_swap") if name in mode]
        with self._binding.clock.changing():
            if any(iteration % period == 0 for period in periods):
                self._overwritten()
            method(mode)

    def _reset_rows(
        self,
        reset: Callable[..., None],
        pruned_indices: torch.Tensor,
        pruned_indices_offsets: torch.Tensor,
        logical_table_ids: torch.Tensor,
        buffer_ids: torch.Tensor,
    ) -> None:
        """Pruning zeroes rows by an op that torch does not count. Its "tables" are features."""
        assert self._dirty
        indices = pruned_indices.to(self._starts.device)
        buffers, edges = buffer_ids.tolist(), pruned_indices_offsets.tolist()
        with self._binding.clock.changing():
            for feature, buffer in zip(logical_table_ids.tolist(), buffers, strict=False):
                rows = indices[edges[buffer] : edges[buffer + 1]]
                bounds = self._starts.new_tensor([0, len(rows)])
                self._dirty.mark_features(rows, bounds, self._starts[feature : feature + 1])
            reset(pruned_indices, pruned_indices_offsets, logical_table_ids, buffer_ids)

    def _move_rows(self, prefetch: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        """A read must not fall between finding a row's cache line and gathering it."""
        with self._binding.clock.changing():
            prefetch(*arguments, **keywords)

    def _drop_cache(self, reset: Callable[[], None]) -> None:
        with self._binding.clock.changing():
            self._overwritten()  # rows fall back to their values on the host
            reset()

    def _overwritten(self) -> None:
        for part in self._parts:
            part.overwritten()

    def _restored(self, step: int, tables: set[str]) -> None:
        self._tbe.reset_cache_states()
        loaded = any(part.schema.name in tables for part in self._parts)
        if self._binding.options.optimizer_state and loaded:
            self._tbe.set_optimizer_step(step)
            private(self._tbe, "iter_cpu").fill_(step)


def _watch_storage(inventory: Inventory, tbe: Any, table: str) -> None:
    """Parts read views of the TBE's tensors, which `to()` or an assigning load would orphan."""
    names = ["weights"] + [f"{kind}_{place}" for kind in _KINDS for place in ("dev", "host", "uvm")]
    found = {name: getattr(tbe, name, None) for name in names}
    held = {name: t.detach() for name, t in found.items() if torch.is_tensor(t) and t.numel()}

    def check() -> None:
        for name, tensor in held.items():
            if getattr(tbe, name).data_ptr() != tensor.data_ptr():
                raise InvalidInputError(
                    f"the {name} of the TBE that holds {table!r} has been replaced or moved since "
                    "the stream was attached; close the stream before that, and attach again after"
                )

    inventory.checks.append(check)


def _turn_off_upstream(tbe: Any) -> None:
    """FBGEMM's own streamer sends nothing in the public wheels, and raises with a UVM cache."""
    if getattr(tbe, "enable_raw_embedding_streaming", False):
        setattr(tbe, _WAS_FLAGGED, True)
        tbe.enable_raw_embedding_streaming = tbe._res_hbm_streaming = False
        vars(tbe).pop("_raw_embedding_streamer", None)  # which also keeps a TBE from being copied
        for name, buffer in list(tbe._buffers.items()):
            if name.startswith(("res_", "_res_")) and buffer is not None:
                tbe._buffers[name] = buffer.new_empty(0)  # one is as large as the cache
