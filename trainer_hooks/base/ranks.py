"""`Ranks`: the few things on which the ranks of a job must agree.

Its methods are collectives, so only the training thread calls them, and every rank does.
"""

import json
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from ps_core import errors
from ps_core.backoff import backoff

_Result = TypeVar("_Result")
_HEARTBEAT_SECONDS = 2.0
_SILENCE_SECONDS = 120.0

Vote = Callable[[], int]
"""Waits for every rank, and gives the greatest of their values."""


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
        """Run `action` on each rank. If it raises on one rank it raises on all, so none hangs."""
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

    def patiently(self, action: Callable[[], _Result]) -> _Result:
        """Like `together`, for an action that may take one rank far longer than another.

        A process group aborts a rank that waits in a collective for long: after ten minutes, under
        NCCL. So the ranks wait for each other through the group's store, for as long as those that
        are still at work show that they are alive.
        """
        if self.group is None or self.size == 1:
            return action()
        store = PrefixStore(self.new_run("trainer_hooks/"), self.group.get_group_store())
        done = threading.Event()

        def beat() -> None:
            while not done.wait(_HEARTBEAT_SECONDS):
                store.add("heartbeats", 1)

        def act_and_wait() -> _Result:
            threading.Thread(target=beat, name="ps-heartbeat", daemon=True).start()
            try:
                result = action()
            except Exception:
                done.set()
                self._await_all(store)
                raise
            finally:
                done.set()
            self._await_all(store)
            return result

        return self.together(act_and_wait)

    def _await_all(self, store: PrefixStore) -> None:
        store.add("finished", 1)
        pauses, beats, heard_at = backoff(0.002, 0.5), 0, time.monotonic()
        while store.add("finished", 0) < self.size:
            time.sleep(next(pauses))
            if (counted := store.add("heartbeats", 0)) != beats:
                beats, heard_at = counted, time.monotonic()
            elif time.monotonic() > heard_at + _SILENCE_SECONDS:
                return  # a rank has died, which the collective that follows reports

    def vote(self, value: int) -> Vote:
        """Start a collective that runs beside training."""
        if self.size == 1:
            return lambda: value
        tensor = torch.full((1,), int(value), device=self._device)
        work = dist.all_reduce(tensor, dist.ReduceOp.MAX, self.group, async_op=True)

        def outcome() -> int:
            work.wait()
            return int(tensor)

        return outcome

    @property
    def waits_on_gpu(self) -> bool:
        """Whether the result of a collective comes only after all the work queued on the GPU."""
        return self.size > 1 and self._device.type != "cpu"

    @property
    def _device(self) -> torch.device:
        # Not `get_backend`, which says "undefined" of a group that was made without naming one.
        if self.group is None or "cpu:" in dist.get_backend_config(self.group):
            return torch.device("cpu")
        return self.group.bound_device_id or torch.device("cuda")

    def _all_gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        tensor = tensor.to(self._device)
        gathered = [torch.empty_like(tensor) for _ in range(self.size)]
        dist.all_gather(gathered, tensor, group=self.group)
        return [part.cpu() for part in gathered]
