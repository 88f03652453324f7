"""The kernel "ssd": `SSDEmbeddingBags` under TorchRec, with a KV-DB for each module."""

import json
from collections.abc import Collection, Sequence
from dataclasses import fields
from pathlib import Path
from urllib.parse import quote

import xxhash

from ps_core.errors import ConflictError, InvalidInputError
from trainer_hooks.base.kernels import KernelSpec, KernelTable, register_kernel
from trainer_hooks.base.ranks import Ranks
from trainer_hooks.ssd.bags import SSDEmbeddingBags
from trainer_hooks.ssd.database import used_databases
from trainer_hooks.ssd.table import SSDTable

NAME = "ssd"

_SHARED = ("directory", "seed", "expire_every", "block_cache_bytes")
_OWN = tuple(field.name for field in fields(SSDTable) if field.name not in ("name", "dim"))


def _table(table: KernelTable) -> SSDTable:
    unknown = table.params.keys() - {*_SHARED, *_OWN}
    if unknown or not {"directory", "cache_rows"} <= table.params.keys():
        raise InvalidInputError(
            f"table {table.name!r}: the kernel {NAME!r} needs directory and cache_rows, and "
            f"takes only {', '.join(_SHARED + _OWN)}, but it got {', '.join(table.params)}"
        )
    own = {name: value for name, value in table.params.items() if name in _OWN}
    own.setdefault("init_range", table.init_range)
    return SSDTable(table.name, table.dim, **own)


def _build(spec: KernelSpec) -> SSDEmbeddingBags:
    shared = {name: value for name, value in spec.tables[0].params.items() if name in _SHARED}
    contents = json.dumps([sorted(table.name for table in spec.tables), spec.shard])
    root = _root(shared.pop("directory"), spec.collection)
    return SSDEmbeddingBags(
        [_table(table) for table in spec.tables],
        root / f"rank-{spec.rank}-{xxhash.xxh3_64_hexdigest(contents.encode())}",
        feature_table_map=spec.feature_table_map,
        pooling_mode=spec.pooling_mode,
        weights_precision=spec.dtype,
        shard=spec.shard,
        device=spec.device,
        **shared,
        **spec.fused_params,
    )


def _root(directory: str | Path, collection: str) -> Path:
    return Path(directory) / (quote(collection, safe="").strip(".") or "tables")


def check_directories(
    modules: Sequence[SSDEmbeddingBags],
    directories: Collection[str | Path],
    collection: str,
    ranks: Ranks,
) -> None:
    """Each KV-DB can vouch only for itself, so check that together they are one model's.

    A collective, for when a collection has built its modules.
    """
    caches = [module._cache for module in modules]
    mine = [(c.database.directory.name, c.clock.step, bool(c.suspects)) for c in caches]
    databases = [one for found in ranks.gather(mine) for one in found]

    def refuse_leftovers() -> None:
        ours = {name for name, _, _ in databases}
        for root in {_root(directory, collection) for directory in directories}:
            if any(path.name not in ours for path in used_databases(root)):
                raise ConflictError(
                    f"{str(root)!r} holds rows from another world size, plan or set of tables; "
                    "delete it or give another directory, then call load_tables() or restore()"
                )

    try:
        ranks.together(refuse_leftovers)
    except BaseException:
        for module in modules:
            module.close()
        raise
    if any(crashed for _, _, crashed in databases) or len({step for _, step, _ in databases}) > 1:
        for cache in caches:
            cache.distrust("is part of a model that a crash left at different steps")


register_kernel(
    NAME, _build, rows_in_memory=lambda table: _table(table).cache_rows, shared_params=_SHARED
)
