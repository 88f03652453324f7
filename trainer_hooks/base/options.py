"""`StreamOptions`: the keyword arguments of `attach` and `install`, checked once."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch
import torch.distributed as dist

from ps_client import Credentials
from ps_core.errors import InvalidInputError
from ps_core.names import matches

installed: dict[str, Any] = {}
"""The options given to `install`, which are the defaults of every stream."""

_BOUNDS = (
    "max_bytes_per_second",
    "memory_limit",
    "spill_limit",
    "spill_dir",
    "dirty_limit",
    "cut_limit",
)
_COUNTS = dict.fromkeys(("every_steps", "snapshot_every", "keep_snapshots"), 1) | dict.fromkeys(
    ("memory_limit", "spill_limit", "dirty_limit", "cut_limit"), 0
)
"""The options that are integers, each with its minimum."""


@runtime_checkable
class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


@dataclass(frozen=True, kw_only=True)
class StreamOptions:
    """The keyword arguments of `attach`, `install` and `resume`."""

    address: str | None = None
    """Any shard, as HOST:PORT. By default `PS_ADDRESS`."""
    model_name: str | None = None
    """The model's name on the server. By default `PS_MODEL`, or else "default"."""
    credentials: Credentials | None = None
    """The token and the TLS files. By default, from the environment."""
    interval: float = 1.0
    """Seconds between sends. Training that is idle for this long counts as paused."""
    every_steps: int | None = None
    """Send every so many steps, instead of every `interval`."""
    dense: bool = True
    """Also stream the parameters and buffers that are not embedding tables."""
    dense_interval: float = 10.0
    """The most seconds that large dense tensors, and so the reported step, wait for a send."""
    count_steps: bool = True
    """If False, only `set_step` moves the step."""
    full_send: bool = True
    """Begin by sending every row, trained or not. `restore` needs them all."""
    check_rows: bool = True
    """Hash every row at each flush and snapshot, to find writes that no hook saw."""
    optimizer_state: bool = False
    """Send fused optimizers' state with each row. `resume`, `optimizers`, `snapshot_every` and
    `stateful` each turn this on.
    """
    optimizers: Sequence[torch.optim.Optimizer] = ()
    """Also send these optimizers' state. Under `install`, pass them to `attach` before the first
    forward pass. `resume` finds them by itself.
    """
    allow_non_finite: Collection[str] = ()
    """Tables, by name or dotted suffix, that may hold NaN or infinity."""
    takeover: bool | None = None
    """Fence the run that holds the tables, instead of waiting. By default `PS_TAKEOVER`."""
    stop_on_error: bool = False
    """Make training raise once streaming has failed for good. True under `resume`."""
    timeout: float = 60.0
    """Seconds that a flush or close waits without progress, unless the call gives its own."""
    exit_timeout: float = 20.0
    """Seconds without progress after which the flush at exit or on SIGTERM gives up."""
    group: "dist.ProcessGroup | None" = None
    """The ranks that stream this model together. By default, those of its sharding or DDP."""
    metrics_port: int | None = None
    """Serve metrics on this port plus `LOCAL_RANK`. By default `PS_TRAINER_METRICS_PORT`."""
    max_bytes_per_second: float | None = None
    """A limit for each rank. Freshly trained rows go before those of a full send."""
    memory_limit: int | None = None
    """Bytes of handed-over rows that may wait in memory. By default 256 MiB."""
    spill_limit: int | None = None
    """Bytes of further rows that may wait on disk. By default 16 GiB."""
    spill_dir: str | Path | None = None
    """Where rows and snapshots wait on disk. By default, the temporary folder."""
    dirty_limit: int | None = None
    """Past this many unsent ids, their table is sent in full instead. By default 2^24."""
    cut_limit: int | None = None
    """Bytes of a snapshot's copy that stay in memory; the rest spills. By default 1 GiB."""
    snapshot_every: int | None = None
    """Take a snapshot every so many steps. Give the same number on every rank."""
    keep_snapshots: int | None = 3
    """How many of the newest unnamed snapshots stay. None keeps all."""
    stateful: Mapping[str, Stateful] | None = None
    """Objects to save by their `state_dict`, such as `{"data": Batches(loader)}`."""

    def __post_init__(self) -> None:
        for name in ("interval", "timeout", "exit_timeout"):
            if not (is_seconds(value := getattr(self, name)) and 0 < value < math.inf):
                raise InvalidInputError(
                    f"{name} must be a positive number of seconds, not {value!r}"
                )
        if not is_seconds(self.dense_interval):
            raise InvalidInputError(
                f"dense_interval must be 0 or more seconds, not {self.dense_interval!r}"
            )
        for name, least in _COUNTS.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Integral) and int(value) >= least):
                raise InvalidInputError(
                    f"{name} must be an integer from {least} up, or None, not {value!r}"
                )
        rate = self.max_bytes_per_second
        if rate is not None and not (isinstance(rate, Real) and float(rate) > 0):
            raise InvalidInputError(
                f"max_bytes_per_second must be a positive number or None, not {rate!r}"
            )
        if not isinstance(self.allow_non_finite, Collection):
            raise InvalidInputError(
                f"allow_non_finite takes the names of tables, not {self.allow_non_finite!r}"
            )
        if isinstance(self.allow_non_finite, str):
            object.__setattr__(self, "allow_non_finite", (self.allow_non_finite,))
        if not (self.group is None or isinstance(self.group, dist.ProcessGroup)):
            raise InvalidInputError(f"group must be a process group or None, not {self.group!r}")
        _check_stateful(self.stateful)
        object.__setattr__(self, "optimizers", _as_optimizers(self.optimizers))
        if self.optimizers or self._resumable:
            object.__setattr__(self, "optimizer_state", True)

    @property
    def _resumable(self) -> bool:
        """Whether all that `resume` needs is streamed from the start."""
        return self.stateful is not None or self.snapshot_every is not None

    def _writer_bounds(self) -> dict[str, Any]:
        return {name: value for name in _BOUNDS if (value := getattr(self, name)) is not None}


def is_seconds(value: object) -> bool:
    return isinstance(value, Real) and float(value) >= 0


def allows_non_finite(options: StreamOptions, table: str) -> bool:
    return any(matches(table, suffix) for suffix in options.allow_non_finite)


def with_defaults(**given: Any) -> StreamOptions:
    return StreamOptions(**installed | given)


def for_rows_set_directly(**given: Any) -> StreamOptions:
    """The options for a streamer or KV-DB, which has no model to resume and sees no step's end."""
    if given.get("snapshot_every") or given.get("stateful"):
        raise InvalidInputError(
            "snapshot_every and stateful are for models; where rows are set directly, call "
            "async_snapshot() at the end of a step"
        )
    return with_defaults(**given | {"snapshot_every": None, "stateful": None})


def pop_stream_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """Remove the options of `attach`, and of FBGEMM's streamer, from a constructor's `arguments`.

    A port becomes the address. Port 0 is what FBGEMM passes when LOCAL_RES_PORT is unset.
    """
    arguments.pop("res_store_shards", None)  # the server's placement decides
    mine = {f.name: arguments.pop(f.name) for f in fields(StreamOptions) if f.name in arguments}
    ports = [arguments.pop(name, None) for name in ("ps_server_port", "res_server_port")]
    addresses = {f"127.0.0.1:{port}" for port in ports if port}
    if address := mine.pop("address", None):
        addresses.add(address)
    if len(addresses) > 1:
        raise InvalidInputError(f"the server is given as both {' and '.join(sorted(addresses))}")
    return mine | ({"address": addresses.pop()} if addresses else {})


def _check_stateful(given: object) -> None:
    if given is None:
        return
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise InvalidInputError('stateful takes objects by name, such as {"data": loader}')
    for name, each in given.items():
        if not isinstance(each, Stateful):
            raise InvalidInputError(
                f"stateful[{name!r}] is a {type(each).__name__}, which lacks state_dict() or "
                "load_state_dict()"
            )


def _as_optimizers(given: object) -> tuple[torch.optim.Optimizer, ...]:
    optimizers: list[Any] = list(given) if isinstance(given, Iterable) else [given]
    for optimizer in optimizers:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise InvalidInputError(
                f"optimizers takes torch optimizers, not a {type(optimizer).__name__}"
            )
    return tuple(optimizers)
