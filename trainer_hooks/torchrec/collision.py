"""Managed-collision (MCH) tables: each slot's raw id, and the buffers that map ids to slots."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torchrec.distributed.mc_embedding_modules import (
    BaseShardedManagedCollisionEmbeddingCollection,
)
from torchrec.modules.mc_embedding_modules import BaseManagedCollisionEmbeddingCollection
from torchrec.modules.mc_modules import MCHManagedCollisionModule

from ps_core.arrays import Array, DType, as_dtype
from ps_core.errors import InvalidInputError
from ps_core.schema import NO_RAW_ID, TableSchema
from ps_core.torch_versions import private
from trainer_hooks.base.hooks import uncompiled, wrap
from trainer_hooks.capture.dense import add_tensor
from trainer_hooks.capture.inventory import Inventory
from trainer_hooks.capture.marked_part import accounted_for
from trainer_hooks.capture.tensor_part import ScannedPart, TensorPart, Tensors
from trainer_hooks.torchrec.flags import Flags
from trainer_hooks.torchrec.sharded import container_of

WRAPPERS = (BaseManagedCollisionEmbeddingCollection, BaseShardedManagedCollisionEmbeddingCollection)

_SEGMENTS = "_output_segments_tensor"


class _Slots:
    """One table's raw ids, in slot order.

    MCH changes its own map a little before it resets the evicted rows. This copy changes together
    with the rows, so a new raw id never travels with the old id's row.
    """

    def __init__(self, module: Any) -> None:
        self.module = module
        self.first: int = private(module, "_output_global_offset")
        self.raw_ids = torch.full_like(private(module, "_mch_sorted_raw_ids"), NO_RAW_ID)
        self.part: TensorPart | None = None
        self.refresh()

    def refresh(self, evicted: torch.Tensor | None = None) -> None:
        """Copy MCH's map again, and mark the slots that changed. The caller holds the clock."""
        slots = private(self.module, "_mch_remapped_ids_mapping") - self.first
        raw_ids = self.raw_ids.index_copy(0, slots, self.module._mch_sorted_raw_ids)
        if self.part is not None:
            self.part.mark_where(raw_ids != self.raw_ids)
            if evicted is not None:
                self.part.mark(evicted)
        self.raw_ids.copy_(raw_ids)
        self._copied = self._version()

    @property
    def is_behind(self) -> bool:
        """The map was written in place, or an interrupt came between it and the eviction."""
        return self._copied != self._version()

    def _version(self) -> object:
        return Tensors(self.module._mch_sorted_raw_ids).versions()


def add_wrapper(
    inventory: Inventory, wrapper: Any, prefix: str, visit: Callable[[nn.Module, str], None]
) -> None:
    is_sharded = isinstance(wrapper, BaseShardedManagedCollisionEmbeddingCollection)
    embeddings = private(wrapper, "_embedding_module")
    collection = private(wrapper, "_managed_collision_collection")
    table_prefix = f"{prefix}_embedding_module.{container_of(embeddings)}."
    slots: dict[str, _Slots] = {}
    enabled = Flags.of(embeddings).enabled if is_sharded else None
    for table, module in private(collection, "_managed_collision_modules").items():
        flagged = enabled is None or table in enabled
        if not inventory.wants(table_prefix + table, flagged=flagged):
            continue
        if not isinstance(module, MCHManagedCollisionModule):
            raise InvalidInputError(
                f"{table_prefix + table!r} cannot be streamed: its ids are mapped by a "
                f"{type(module).__name__}, and only MCHManagedCollisionModule is supported"
            )
        slots[table] = _Slots(module)
        inventory.raw_ids[table_prefix + table] = slots[table].raw_ids
        inventory.schema_fields[table_prefix + table] = _unmapped_ids(module)
        key = f"{prefix}_managed_collision_collection._managed_collision_modules.{table}."
        total = private(collection, "_table_name_to_config")[table].num_embeddings
        _add_buffers(inventory, slots[table], key, total, not is_sharded and inventory.replicated)
        buffers = [key + name for name in module.state_dict()]
        inventory.bundles.append([table_prefix + table, *buffers])

    visit(embeddings, f"{prefix}_embedding_module.")
    if inventory.binding.watch:
        parts = {p.schema.name: p for p in inventory.tables if isinstance(p, TensorPart)}
        for table, entry in slots.items():
            entry.part = parts.get(table_prefix + table)
            _watch_loads(inventory, entry)
        _watch_evictions(inventory, wrapper if is_sharded else collection, is_sharded, slots)


def _unmapped_ids(module: Any) -> dict[str, Any]:
    """Each rank gives its last slot for the raw ids that it has not mapped."""
    edges = private(module, "_init" + _SEGMENTS).tolist()
    shared_rows = tuple(edge - 1 for edge in edges if edge > 0)
    return {"shared_rows": shared_rows, "input_hash_size": module.input_size()}


def _watch_evictions(
    inventory: Inventory, owner: Any, is_sharded: bool, slots: dict[str, _Slots]
) -> None:
    """Sharded, `_evict` takes the evicted slots and resets their rows. Else `evict` gives them."""
    clock = inventory.binding.clock

    def around(evict: Callable[..., Any], *evictions: dict[str, torch.Tensor | None]) -> Any:
        with clock.changing(), accounted_for(inventory.tables):
            result = evict(*evictions)
            evicted = evictions[0] if is_sharded else result
            for table, entry in slots.items():
                if evicted.get(table) is not None or entry.is_behind:
                    entry.refresh(evicted.get(table))
        return result

    def catch_up() -> None:
        for entry in slots.values():
            if entry.is_behind:
                with clock.changing():
                    entry.refresh()

    clock.before_flush.append(catch_up)
    method = "_evict" if is_sharded else "evict"
    wrap(owner, method, uncompiled(around, "a managed-collision table"), inventory.binding.cleanup)


def _watch_loads(inventory: Inventory, slots: _Slots) -> None:
    def around(load: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        load(*arguments, **keywords)
        slots.refresh()

    wrap(slots.module, "_load_from_state_dict", around, inventory.binding.cleanup)
    inventory.resend_after_load(slots.module, [slots.part] if slots.part else [])
    inventory.after_restore.append(lambda _: slots.refresh())


def _add_buffers(inventory: Inventory, slots: _Slots, key: str, total: int, replica: bool) -> None:
    """Buffers with an entry for each slot get a row for each, so that any ranks can share them."""
    binding, module = inventory.binding, slots.module
    if not binding.options.dense:
        if not binding.watch:
            raise InvalidInputError(f"{key[:-1]!r} is restored from its buffers; pass dense=True")
        return

    def add(name: str, dtype: DType) -> None:
        schema = TableSchema(
            key + name, 1, dtype, total, kind="buffer", state_key=key + name, shape=(total,)
        )
        part = ScannedPart(
            schema, binding, lambda _: Tensors(getattr(module, name)[:, None]), first=slots.first
        )
        inventory.add(part, dense=True, replica=replica)

    for name, buffer in module.state_dict().items():
        if name.startswith("_mch_"):
            add(name, as_dtype(buffer.dtype))
        elif binding.watch or name != _SEGMENTS:
            add_tensor(inventory, module, name, key + name, "buffer")
        else:  # it describes this job's shards, so the stored one is only checked
            add_tensor(inventory, _copy_of(buffer), "copy", key + name, "buffer")

    def check(segments: Array) -> str | None:
        edges = sorted(edge for edge in segments.ravel().tolist() if edge >= 0)
        if {slots.first, slots.first + len(slots.raw_ids)} <= set(edges):
            return None
        return (
            f"{key[:-1]!r} was trained on {len(edges) - 1} ranks, each with raw ids of its own, "
            "and MCH can only merge whole shards; restore on a number of ranks that divides it"
        )

    if not binding.watch:
        inventory.restore_checks.append((key + _SEGMENTS, check))
        inventory.after_restore.append(lambda _: private(module, "_sort_mch_buffers")())


def _copy_of(buffer: torch.Tensor) -> nn.Module:
    holder = nn.Module()
    holder.register_buffer("copy", buffer.clone())
    return holder
