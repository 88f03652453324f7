"""From a sharded embedding collection, through its lookups and kernels, to this rank's rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection

from ps_core.errors import InvalidInputError
from ps_core.module_names import unwrap
from ps_core.torch_versions import private
from trainer_hooks.base.hooks import wrap
from trainer_hooks.base.part import Part, Region, Streamable
from trainer_hooks.capture.inventory import Inventory, Target
from trainer_hooks.capture.tbe import add_tbe, is_tbe
from trainer_hooks.torchrec.flags import Flags

COLLECTIONS = (ShardedEmbeddingBagCollection, ShardedEmbeddingCollection)


def container_of(collection: Any) -> str:
    """The child under which `state_dict` lists the tables, sharded or not."""
    return "embedding_bags" if hasattr(collection, "embedding_bags") else "embeddings"


def lookups_of(collection: Any) -> list[Any]:
    """Lookups are not children of the collection, so `modules()` misses them and their kernels."""
    return [unwrap(lookup) for lookup in private(collection, "_lookups")]


def kernels_of(collection: Any) -> list[Any]:
    return [k for lookup in lookups_of(collection) for k in private(lookup, "_emb_modules")]


def add_collection(inventory: Inventory, collection: Any, prefix: str) -> None:
    flags = Flags.of(collection)
    container = container_of(collection)
    prefix = f"{prefix}{container}."
    skipped = frozenset(
        table
        for table in flags.tables
        if not inventory.wants(prefix + table, flagged=table in flags.enabled)
    )
    parts: list[Part] = []
    for lookup in lookups_of(collection):
        kernels = private(lookup, "_emb_modules")
        if not len(kernels):  # this rank holds no rows, and the backward pass ends at a stand-in
            inventory.count_steps(private(lookup, "_dummy_embs_tensor"), stepped=False)
        for kernel in kernels:
            parts += _add_kernel(inventory, kernel, prefix, skipped)
    for table, holder in getattr(collection, container).items():
        mine = [part for part in parts if part.schema.name == prefix + table]
        inventory.resend_after_load(holder, mine)
    inventory.resend_after(collection, "reset_parameters", parts)
    if inventory.binding.watch and hasattr(collection, "update_shards"):
        wrap(collection, "update_shards", _refuse_resharding, inventory.binding.cleanup)


def _add_kernel(
    inventory: Inventory, kernel: Any, prefix: str, skipped: frozenset[str]
) -> Sequence[Part]:
    tables = kernel.config.embedding_tables
    regions = tuple(map(_region, tables))
    for table in tables:
        if table.name not in skipped and getattr(table, "stash_weights", False):
            raise InvalidInputError(
                f"{prefix + table.name!r} cannot be streamed with stash_weights=True, which takes "
                "its rows off the device in mid-step; turn that off"
            )
    if isinstance(kernel, Streamable):
        binding = replace(inventory.binding, prefix=prefix, shards=regions, skipped=skipped)
        unwanted = {prefix + table for table in skipped}
        parts = [p for p in kernel.table_parts(binding) if p.schema.name not in unwanted]
        for part in parts:
            inventory.add(part)
        return parts
    targets = [
        None
        if region.table in skipped
        else Target(
            prefix + region.table,
            f"{prefix}{region.table}.weight",
            region,
            replica=table.local_metadata is None and inventory.replicated,
        )
        for table, region in zip(tables, regions, strict=True)
    ]
    tbe: Any = getattr(kernel, "emb_module", None)
    shapes = [(len(region.rows), region.columns[1] - region.columns[0]) for region in regions]
    if is_tbe(tbe) and [spec[:2] for spec in tbe.embedding_specs] == shapes:
        return add_tbe(inventory, tbe, targets)
    if names := [target.name for target in targets if target]:
        raise InvalidInputError(
            f"{', '.join(map(repr, names))} cannot be streamed: the kernel "
            f"{type(kernel).__name__} does not keep its rows in an FBGEMM TBE of their size, and "
            "has no table_parts() method. Use the fused or dense kernel, or flag only other tables"
        )
    return []


def _region(table: Any) -> Region:
    count, dim = table.num_embeddings, table.embedding_dim
    if table.local_metadata is None:  # data-parallel
        return Region(table.name, count, dim, range(count), (0, dim))
    row, column = table.local_metadata.shard_offsets
    height, width = table.local_metadata.shard_sizes
    return Region(table.name, count, dim, range(row, row + height), (column, column + width))


def _refuse_resharding(*_: object, **__: object) -> NoReturn:
    raise InvalidInputError(
        "a model cannot be resharded while it streams; close the stream, reshard, and attach again"
    )
