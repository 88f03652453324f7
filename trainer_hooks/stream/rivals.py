"""Notices ranks of one job that stream the same tables, each as a run of its own.

That is what `attach` does before the DDP wrap, when the model does not yet show its ranks. It
cannot use a collective to find out, since a job may well attach on one rank only.
"""

import os
from contextlib import ExitStack, suppress

import torch.distributed as dist

from ps_client import Client
from ps_core.errors import InvalidInputError


def claim_alone(client: Client, table: str, cleanup: ExitStack) -> None:
    """Raise if another rank of the default group streams this table by itself too."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return
    store, rank = dist.distributed_c10d._get_default_store(), str(dist.get_rank())
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun's store outlives it
    key = f"trainer_hooks/{attempt}/{client.address}/{client.model}/{table}"
    first = store.compare_set(key, "", rank).decode()
    if first != rank:
        raise InvalidInputError(
            f"ranks {first} and {rank} each stream table {table!r} of model {client.model!r} as a "
            "run of its own; on every rank, attach after wrapping the model in DDP, or pass "
            "group=torch.distributed.group.WORLD"
        )

    def give_up() -> None:
        with suppress(dist.DistError):  # the store's host may have exited first
            store.delete_key(key)

    cleanup.callback(give_up)
