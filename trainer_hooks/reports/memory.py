"""`memory_report`: where one rank's bytes are, table by table."""

import io
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any, Literal

import torch
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text
from torch import nn

from ps_core.units import format_size
from trainer_hooks.base.modules import is_embedding
from trainer_hooks.capture.dtensor import local
from trainer_hooks.capture.tbe import bare_table_names, is_tbe
from trainer_hooks.capture.tensor_part import TensorPart
from trainer_hooks.model.attachment import streams_of
from trainer_hooks.model.discovery import holders_of
from trainer_hooks.model.ssd_modules import is_ssd

if TYPE_CHECKING:
    from trainer_hooks.ssd.bags import SSDEmbeddingBags

Kind = Literal["weights", "cache", "optimizer_state", "kvdb", "streaming", "dense"]


@dataclass(frozen=True)
class MemoryUse:
    """Bytes in each place."""

    ram: int = 0
    gpu: int = 0
    ssd: int = 0

    def __add__(self, other: "MemoryUse") -> "MemoryUse":
        return MemoryUse(self.ram + other.ram, self.gpu + other.gpu, self.ssd + other.ssd)


_Entry = tuple[str, Kind, MemoryUse]


@dataclass(frozen=True)
class MemoryReport:
    uses: dict[tuple[str, Kind], MemoryUse]
    """By table and kind. The table is "" for what belongs to no one table."""

    def total(self, *, table: str | None = None, kind: Kind | None = None) -> MemoryUse:
        chosen = (u for (t, k), u in self.uses.items() if table in (None, t) and kind in (None, k))
        return sum(chosen, MemoryUse())

    def __str__(self) -> str:
        sizes = (Column(place, justify="right") for place in ("RAM", "GPU", "SSD"))
        table = Table("table", "kind", *sizes, box=None, pad_edge=False)
        for (name, kind), use in [*self.uses.items(), (("total", ""), self.total())]:
            table.add_row(
                Text(name), kind, *(format_size(n) if n else "-" for n in vars(use).values())
            )
        text = io.StringIO()
        Console(file=text, width=1000, color_system=None).print(table)
        return text.getvalue().rstrip("\n")


def memory_report(model: nn.Module) -> MemoryReport:
    """What this rank holds of `model` now. It is not a collective, and reads no rows.

    The report has these kinds of use:

    - `weights`: a table's rows, in memory or in the KV-DB.
    - `cache`: cached rows and their bookkeeping.
    - `optimizer_state`: a fused optimizer's state.
    - `kvdb`: RocksDB's buffers, and what its files hold besides the rows.
    - `streaming`: the record of changed rows, and the rows that wait to be sent.
    - `dense`: all other parameters and buffers.
    """
    uses: dict[tuple[str, Kind], MemoryUse] = defaultdict(MemoryUse)
    counted: set[int] = set()  # a tied weight counts once
    entries = [_entries(*found, counted) for found in holders_of(model)]
    for table, kind, use in chain(*entries, _streaming(model)):
        if use != MemoryUse():
            uses[table, kind] += use
    return MemoryReport(dict(sorted(uses.items(), key=lambda item: not item[0][0])))


def _entries(
    prefix: str, names: list[str] | None, module: nn.Module, counted: set[int]
) -> Iterator[_Entry]:
    if is_ssd(module):
        yield from _ssd_tables(prefix, module)
    elif is_tbe(module):
        yield from _tbe_tables(prefix, names, module)
    elif names is not None:  # someone else's kernel, whose tables cannot be told apart
        yield (
            prefix + "+".join(names),
            "weights",
            _use_of([*module.parameters(), *module.buffers()]),
        )
    else:
        own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        own = [tensor for tensor in own if id(tensor) not in counted]
        counted.update(map(id, own))
        if is_embedding(module):
            yield prefix[:-1] or "weight", "weights", _use_of(own)
        else:
            yield "", "dense", _use_of(own)


def _ssd_tables(prefix: str, bags: "SSDEmbeddingBags") -> Iterator[_Entry]:
    cache, in_rows = bags._cache, 0
    with cache.lock:
        cache.check_open()
        for number, table in enumerate(bags.tables):
            rows, *state = cache.tensors[number].values()
            stored = cache.database.rows[number].count or 0
            weights = stored * rows[0].nbytes
            states = stored * sum(tensor[0].nbytes for tensor in state)
            name, in_rows = prefix + table.name, in_rows + weights + states
            yield name, "weights", MemoryUse(ssd=weights)
            yield name, "cache", _use_of([rows]) + MemoryUse(ram=cache.slots.nbytes(number))
            yield name, "optimizer_state", _use_of(state) + MemoryUse(ssd=states)
        # Keys, ages, indexes and old versions of rows. New rows may still be in RocksDB's memory.
        rest = max(cache.database.disk_bytes - in_rows, 0)
        yield "", "kvdb", MemoryUse(ram=cache.database.ram_bytes, ssd=rest)


def _tbe_tables(prefix: str, names: list[str] | None, tbe: Any) -> Iterator[_Entry]:
    weights = tbe.split_embedding_weights()
    names = names or bare_table_names(tbe)
    for name, rows in zip(names, weights, strict=True):
        yield prefix + name, "weights", _use_of([rows])
    if getattr(tbe, "optimizer", None) is None or tbe.optimizer.name == "NONE":
        return
    for name, state in zip(names, tbe.split_optimizer_states(), strict=False):  # SGD has none
        yield prefix + name, "optimizer_state", _use_of(state)
    yield "", "cache", _use_of([tbe.lxu_cache_weights])  # a UVM cache, which its tables share


def _streaming(model: nn.Module) -> Iterator[_Entry]:
    for stream in streams_of(model):
        yield "", "streaming", MemoryUse(ram=stream.stats().backlog_bytes)
        for part in stream._parts:
            on_gpu = isinstance(part, TensorPart) and part.device.is_gpu
            marks = getattr(part, "nbytes", 0)
            yield "", "streaming", MemoryUse(gpu=marks) if on_gpu else MemoryUse(ram=marks)


def _use_of(tensors: Iterable[torch.Tensor]) -> MemoryUse:
    use = MemoryUse()
    for tensor in map(local, tensors):
        if not tensor.is_meta:
            use += MemoryUse(ram=tensor.nbytes) if tensor.is_cpu else MemoryUse(gpu=tensor.nbytes)
    return use
