"""`Ranks`: the few things on which the ranks of a job must agree.

Its methods are collectives, so only the training thread calls them, and every rank does.
"""

import json
import uuid
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ps_core import errors

_Result = TypeVar("_Result")


class Ranks:
    """A process group or, given none, this process alone."""

    def __init__(self, group: "dist.ProcessGroup | None" = None) -> None:
        self.group = group
        self.rank = 0 if group is None else dist.get_rank(group)
        self.size = 1 if group is None else dist.get_world_size(group)

    def new_run(self, prefix: str = "") -> str:
        """An id that no other stream or launch has, a restart by torchrun included."""
        return str(self.gather(prefix + uuid.uuid4().hex)[0])

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value. It travels as JSON, since torch's object collectives pickle."""
        if self.size == 1:
            return [value]
        mine = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        sizes = [int(size) for size in self._all_gather(torch.tensor([len(mine)], device="cpu"))]
        texts = self._all_gather(torch.nn.functional.pad(mine, (0, max(sizes) - len(mine))))
        return [
            json.loads(text[:size].numpy().tobytes())
            for text, size in zip(texts, sizes, strict=True)
        ]

    def together(self, action: Callable[[], _Result]) -> _Result:
        """Run `action` on each rank. If it fails on one it fails on all, so none waits on."""
        try:
            result = action()
        except Exception as error:
            self.gather([type(error).__name__, str(error)])
            raise
        for rank, failure in enumerate(self.gather(None)):
            if failure:
                name, message = failure
                raise getattr(errors, name, errors.PSError)(f"on rank {rank}: {message}")
        return result

    def _all_gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        # Not `get_backend`, which says "undefined" of a group that was made without naming one.
        if self.group is not None and "cpu:" not in dist.get_backend_config(self.group):
            tensor = tensor.to(self.group.bound_device_id or "cuda")
        gathered = [torch.empty_like(tensor) for _ in range(self.size)]
        dist.all_gather(gathered, tensor, group=self.group)
        return [part.cpu() for part in gathered]
