"""The registry of custom compute kernels: modules that stand in for a TBE under TorchRec."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch

from ps_core.errors import ConflictError, NotFoundError
from ps_core.names import check_name


class Kernel:
    """Marks a table for the kernel registered as `name`, with that kernel's own parameters."""

    def __init__(self, name: str, /, **params: Any) -> None:
        self.name = name
        self.params: Mapping[str, Any] = params

    def __repr__(self) -> str:
        return f"Kernel({self.name!r}, **{self.params!r})"


@dataclass(frozen=True)
class KernelTable:
    name: str
    dim: int
    init_range: tuple[float, float]
    params: Mapping[str, Any]
    """Those of the table's `Kernel`."""


@dataclass(frozen=True)
class KernelSpec:
    """What one module of a kernel must serve: some tables of one collection, on one rank."""

    tables: tuple[KernelTable, ...]
    feature_table_map: tuple[int, ...]
    pooling_mode: str
    """"sum", "mean" or "none"."""
    dtype: torch.dtype
    fused_params: Mapping[str, Any]
    """FBGEMM's arguments, such as `optimizer` and `learning_rate`, without those for streaming."""
    shard: tuple[int, int]
    """(index, count): the module gets the global ids with `uint64(id) % count == index`."""
    device: torch.device
    collection: str
    """The collection's path in the model."""
    rank: int


@dataclass(frozen=True)
class Registration:
    build: Callable[[KernelSpec], torch.nn.Module]
    rows_in_memory: Callable[[KernelTable], int]
    shared_params: Collection[str]


_registry: dict[str, Registration] = {}


def register_kernel(
    name: str,
    build: Callable[[KernelSpec], torch.nn.Module],
    *,
    rows_in_memory: Callable[[KernelTable], int],
    shared_params: Collection[str] = (),
) -> None:
    """Make a kernel known to `Kernel(name, ...)`. Do so on every rank, before planning.

    `build` returns a module that is called like FBGEMM's TBE and updates its rows in the backward
    pass. It streams if it has `table_parts`. Its `set_learning_rate` and `prefetch` are called if
    it has them. The planner charges a table for `rows_in_memory` rows, over all its ranks. Tables
    share a module only if they agree on the `shared_params`.
    """
    registration = Registration(build, rows_in_memory, frozenset(shared_params))
    if _kernels().setdefault(check_name(name, "kernel"), registration) != registration:
        raise ConflictError(f"another kernel is registered as {name!r}; choose another name")


def registration_of(kernel: Kernel) -> Registration:
    if kernel.name not in _kernels():
        raise NotFoundError(
            f"there is no kernel {kernel.name!r}, only {', '.join(map(repr, _registry))}; "
            "call register_kernel() first"
        )
    return _registry[kernel.name]


def _kernels() -> dict[str, Registration]:
    import_module("trainer_hooks.ssd.kernel")  # ours registers itself, as any other does
    return _registry
