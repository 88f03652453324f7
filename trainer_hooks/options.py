"""`StreamOptions`: the keyword arguments of `attach` and `install`, checked once."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from ps_client import Credentials
from ps_core.errors import InvalidInputError
from ps_core.names import matches


@dataclass(frozen=True, kw_only=True)
class StreamOptions:
    """docs/torchrec.md explains each of these to users."""

    address: str | None = None
    model_name: str | None = None
    credentials: Credentials | None = None
    interval: float = 1.0
    """Seconds between sends. With `every_steps`, the silence that counts as a pause."""
    every_steps: int | None = None
    dense: bool = True
    """Whether parameters and buffers that are no tables are included."""
    dense_interval: float = 10.0
    count_steps: bool = True
    """If not, only `set_step` moves the step."""
    full_send: bool = True
    optimizer_state: bool = False
    optimizers: Sequence[torch.optim.Optimizer] = ()
    """Those that `optimizer.step()` runs. Giving any turns `optimizer_state` on."""
    allow_non_finite: Collection[str] = ()
    """Tables, by name or dotted suffix."""
    takeover: bool | None = None
    stop_on_error: bool = False
    timeout: float = 60.0
    """Seconds that a flush or close waits, unless the call gives its own."""
    exit_timeout: float = 20.0
    group: "dist.ProcessGroup | None" = None
    """The ranks that stream this model together."""
    metrics_port: int | None = None

    def __post_init__(self) -> None:
        for name in ("interval", "timeout", "exit_timeout"):
            if not 0 < getattr(self, name) < math.inf:
                raise InvalidInputError(
                    f"{name} must be a positive number of seconds, not {getattr(self, name)!r}"
                )
        if not self.dense_interval >= 0:
            raise InvalidInputError(
                f"dense_interval must be 0 or more seconds, not {self.dense_interval!r}"
            )
        if self.every_steps is not None and not (
            isinstance(self.every_steps, int) and self.every_steps > 0
        ):
            raise InvalidInputError(
                f"every_steps must be a positive integer or None, not {self.every_steps!r}"
            )
        if not isinstance(self.allow_non_finite, Collection):
            raise InvalidInputError(
                f"allow_non_finite takes the names of tables, not {self.allow_non_finite!r}"
            )
        if isinstance(self.allow_non_finite, str):
            object.__setattr__(self, "allow_non_finite", (self.allow_non_finite,))
        if isinstance(self.optimizers, torch.optim.Optimizer):
            object.__setattr__(self, "optimizers", (self.optimizers,))
        if self.optimizers:
            object.__setattr__(self, "optimizer_state", True)

    def allows_non_finite(self, table: str) -> bool:
        return any(matches(table, suffix) for suffix in self.allow_non_finite)
