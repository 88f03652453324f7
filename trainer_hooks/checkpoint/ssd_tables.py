"""Saves and loads the rows of SSD-backed tables, which `state_dict` does not hold.

A checkpoint is safetensors files and a manifest that is written last. It holds global ids, so it
loads under any world size and plan.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy
import torch
import torch.distributed as dist
import xxhash

from ps_core.errors import (
    ConflictError,
    CorruptionError,
    ExhaustedError,
    InvalidInputError,
    NotFoundError,
)
from ps_core.files import sync_path
from trainer_hooks.base.ranks import Ranks
from trainer_hooks.model import discovery
from trainer_hooks.model.ssd_modules import ssd_modules_of
from trainer_hooks.ssd.bags import SSDEmbeddingBags
from trainer_hooks.ssd.keyspace import NOT_FILED, Keyspace
from trainer_hooks.ssd.manifest import describe, read_manifest, write_manifest

_MANIFEST = "ssd-tables.json"
_PAGES_PER_FILE = 16

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class _Table:
    """This rank's rows of a table."""

    name: str
    bags: SSDEmbeddingBags
    number: int

    @property
    def layout(self) -> dict[str, Any]:
        return describe(self.bags._schemas[self.number])

    @property
    def keyspaces(self) -> dict[str, Keyspace]:
        database = self.bags._cache.database
        return {"rows": database.rows[self.number], "sightings": database.sightings[self.number]}


def save_tables(
    model: torch.nn.Module, path: str | PathLike[str], *, group: "dist.ProcessGroup | None" = None
) -> int:
    """Save all SSD-backed tables in `model` into a directory, and return their step.

    Call it between steps. For a sharded model, or with `group`, every rank must call it, and
    `path` must be on storage that they share. It may be `torch.distributed.checkpoint`'s directory.
    """
    folder = Path(path)
    tables, ranks = _find(model, group)

    def write_files() -> list[dict[str, Any]]:
        if (folder / _MANIFEST).exists():
            raise ConflictError(
                f"{str(folder)!r} holds a checkpoint already; give another directory"
            )
        folder.mkdir(parents=True, exist_ok=True)
        return [_save(table, folder, f"ssd-{ranks.rank}-{i}") for i, table in enumerate(tables)]

    shards = [shard for found in ranks.gather(_on_disk(ranks, write_files)) for shard in found]
    manifest = _join(shards)

    def finish() -> None:
        if ranks.rank == 0:
            for file in (file for table in manifest["tables"].values() for file in table["files"]):
                if not (folder / file["name"]).exists():
                    raise InvalidInputError(
                        f"{str(folder)!r} must be on storage that all ranks share"
                    )
            write_manifest(folder / _MANIFEST, manifest)

    _on_disk(ranks, finish)
    return int(manifest["step"])


def load_tables(
    model: torch.nn.Module, path: str | PathLike[str], *, group: "dist.ProcessGroup | None" = None
) -> int:
    """Replace all SSD-backed tables in `model` with a checkpoint's, and return its step.

    For a sharded model, or with `group`, every rank must call it. All is checked before any table
    is touched. A running stream sends the tables again, which removes the ids that they now lack.
    """
    folder = Path(path)
    tables, ranks = _find(model, group)
    manifest = _on_disk(ranks, lambda: _check(tables, folder))
    by_module: dict[SSDEmbeddingBags, list[_Table]] = {}
    for table in tables:
        by_module.setdefault(table.bags, []).append(table)

    def fill(own: list[_Table]) -> None:
        for table in own:
            _load(table, folder, manifest["tables"][table.name])

    def load() -> None:
        for bags, own in by_module.items():
            step = max(manifest["tables"][table.name]["step"] for table in own)
            bags._replace(step, partial(fill, own))

    _on_disk(ranks, load)
    return int(manifest["step"])


def _find(model: torch.nn.Module, group: "dist.ProcessGroup | None") -> tuple[list[_Table], Ranks]:
    tables = [
        _Table(prefix + table.name, bags, number)
        for prefix, bags in ssd_modules_of(model)
        for number, table in enumerate(bags.tables)
    ]
    ranks = Ranks(group or discovery.group_of(model, dense=False))
    if not any(ranks.gather(len(tables))):
        raise InvalidInputError("this model has no SSD-backed tables; state_dict() holds all of it")
    return tables, ranks


def _on_disk(ranks: Ranks, action: Callable[[], _Result]) -> _Result:
    def run() -> _Result:
        try:
            return action()
        except OSError as error:
            raise ExhaustedError(f"cannot use the checkpoint's directory: {error}") from error

    return ranks.patiently(run)


def _save(table: _Table, folder: Path, stem: str) -> dict[str, Any]:
    cache = table.bags._cache
    cache.write_back(table.number)
    shard = [cache.owned.remainder, cache.owned.modulus]
    files: list[dict[str, Any]] = []
    for kind, keyspace in table.keyspaces.items():
        scan = keyspace.scan()
        while pages := list(islice(scan, _PAGES_PER_FILE)):
            tensors = {"ids": np.concatenate([ids for ids, _ in pages])} | {
                field: np.concatenate([records[field] for _, records in pages])
                for field in keyspace.dtype.names or ()
            }
            data, name = safetensors.numpy.save(tensors), f"{stem}-{len(files)}.safetensors"
            (folder / name).write_bytes(data)
            sync_path(folder / name)
            checksum = xxhash.xxh3_64_hexdigest(data)
            files.append({"name": name, "kind": kind, "shard": shard, "xxh3": checksum})
    sync_path(folder)
    return {
        "name": table.name,
        "shard": shard,
        "layout": table.layout,
        "step": table.bags.step,
        "files": files,
    }


def _join(shards: list[dict[str, Any]]) -> dict[str, Any]:
    """The manifest, if these shards make up whole tables at one step each."""
    by_table: dict[str, list[dict[str, Any]]] = {}
    for shard in shards:
        by_table.setdefault(shard["name"], []).append(shard)
    tables = {}
    for name, own in by_table.items():
        places, steps = sorted(shard["shard"] for shard in own), [shard["step"] for shard in own]
        if places != [[index, len(own)] for index in range(len(own))]:
            raise InvalidInputError(
                f"the shards of table {name!r} are {places} (index, count), which is not the "
                "whole table once; give the group of all the ranks that hold it"
            )
        if len(set(steps)) > 1:
            raise ConflictError(
                f"the shards of table {name!r} are at steps {steps}; save at one step on all ranks"
            )
        files = [file for shard in own for file in shard["files"]]
        tables[name] = {"layout": own[0]["layout"], "step": steps[0], "files": files}
    return {"step": max((table["step"] for table in tables.values()), default=0), "tables": tables}


def _check(tables: list[_Table], folder: Path) -> dict[str, Any]:
    if not (folder / _MANIFEST).exists():
        raise NotFoundError(
            f"{str(folder)!r} has no {_MANIFEST}: save_tables() never finished there"
        )
    manifest = read_manifest(folder / _MANIFEST, "step", "tables")
    for table in tables:
        saved = manifest["tables"].get(table.name)
        if saved is None:
            raise NotFoundError(
                f"the checkpoint in {str(folder)!r} has no table {table.name!r}, "
                f"only {', '.join(map(repr, islice(manifest['tables'], 5)))}"
            )
        if saved["layout"] != table.layout:
            raise ConflictError(
                f"table {table.name!r} was saved as {saved['layout']}, but is now {table.layout}; "
                "give it the same dim, precision and optimizer"
            )
        for _ in _read_files(table, folder, saved):
            pass
    return manifest


def _read_files(table: _Table, folder: Path, saved: dict[str, Any]) -> Iterator[tuple[str, bytes]]:
    """The kind and the checked bytes of each file that may hold ids of this shard."""
    owned = table.bags._cache.owned
    for file in saved["files"]:
        index, count = file["shard"]
        if (index - owned.remainder) % math.gcd(count, owned.modulus):
            continue
        path = folder / Path(file["name"]).name
        data = path.read_bytes() if path.is_file() else b""
        if xxhash.xxh3_64_hexdigest(data) != file["xxh3"]:
            raise CorruptionError(f"{str(path)!r} is missing or damaged; load another checkpoint")
        yield file["kind"], data


def _load(table: _Table, folder: Path, saved: dict[str, Any]) -> None:
    for kind, data in _read_files(table, folder, saved):
        keyspace, tensors = table.keyspaces[kind], safetensors.numpy.load(data)
        mine = np.flatnonzero(table.bags._cache.owned.holds(tensors["ids"]))
        for start in range(0, len(mine), keyspace.page_rows):
            page = mine[start : start + keyspace.page_rows]
            records = np.empty(len(page), keyspace.dtype)
            for field in keyspace.dtype.names or ():
                records[field] = tensors[field][page]
            keyspace.put(tensors["ids"][page], records, np.full(len(page), NOT_FILED))
